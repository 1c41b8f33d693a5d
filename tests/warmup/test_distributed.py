"""One job of four real processes plays all the scenes of `ranks.py`; each test reads one."""

import sys
from pathlib import Path

import pytest

from cachectl import Store
from tests.warmup.helpers import lines_of, run

pytestmark = pytest.mark.frameworks

SCENES = (
    *("shared_directory", "separate_directories", "decorator", "tuning", "unsaved_tuning", "under_hooks"),
    *("other_gpu", "unusable_cache", "root_fails", "function_fails_on_root", "bad_root"),
    *("restarted", "two_threads", "leftovers", "root_dies"),
)


class Job:
    def __init__(self, directory):
        self.directory = directory
        variables = {"HOME": directory, "TILELANG_CACHE_DIR": directory / "import"}
        command = [sys.executable, Path(__file__).with_name("ranks.py"), directory, *SCENES]
        self.stderr = run(command, directory, 0, variables).err
        self._seen = [lines_of(directory / f"{rank}.jsonl") for rank in range(4)]

    def each(self, scene, field):
        """By rank, leaving out one that died."""
        return [seen[field] for rank in self._seen for seen in rank if seen["scene"] == scene]

    def results(self, scene):
        assert self.each(scene, "error") == [None] * 4, self.stderr
        return self.each(scene, "result")

    def compiles(self, scene):
        return [len(spans) for spans in self.each(scene, "compiles")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("ranks"))


def test_a_late_root_still_compiles_first(job):
    assert job.results("shared_directory") == [[2]] * 4
    assert job.compiles("shared_directory") == [1, 0, 0, 0]
    ((_, root_compiled),) = job.each("shared_directory", "compiles")[0]
    assert min(job.each("shared_directory", "ended")) > root_compiled


def test_root_1_compiles_for_four_separate_caches(job):
    assert job.results("separate_directories") == [[3]] * 4
    assert job.compiles("separate_directories") == [0, 1, 0, 0]


def test_the_decorator_takes_its_group_later(job):
    assert job.results("decorator") == [None, None, [4], [4]]
    assert job.compiles("decorator") == [0, 0, 1, 0]


def test_all_ranks_use_the_roots_winner(job):
    assert job.results("tuning") == [[[5], 32]] * 4
    assert job.compiles("tuning") == [2, 0, 0, 0]
    assert job.each("tuning", "timed") == [2, 0, 0, 0]


def test_a_tuning_that_tilelang_does_not_save_travels_as_its_winner(job):
    assert job.results("unsaved_tuning") == [[[6], 32]] * 4
    assert job.compiles("unsaved_tuning") == [2, 0, 0, 0]


def test_under_hooks_tilelangs_own_functions_take_the_keywords(job):
    assert job.results("under_hooks") == [[7, 8]] * 4
    assert job.compiles("under_hooks") == [1, 0, 0, 1]
    received = Store(job.directory).ls("tuned", state=job.directory / "caches" / "1")
    assert [entry.label for entry in received] == ["tuned(8)"]


def test_a_rank_on_another_gpu_model_compiles_for_itself_after_the_root(job):
    assert job.results("other_gpu") == [[9]] * 4
    assert job.compiles("other_gpu") == [1, 0, 1, 0]
    root, _, other, _ = job.each("other_gpu", "compiles")
    assert other[0][0] > root[0][1]


def test_a_rank_that_cannot_store_the_entry_says_so_and_compiles(job):
    assert job.results("unusable_cache") == [[10]] * 4
    assert job.compiles("unusable_cache") == [1, 1, 0, 0]
    assert job.stderr.count("cachectl: compile_once could not") == 1


def test_a_root_failure_reaches_every_rank_and_no_other_compiles(job):
    message = (
        "RuntimeError: compile_once: the root failed to build main: ValueError: ptxas ran out of registers"
    )
    assert job.each("root_fails", "error") == [message] * 4
    assert job.compiles("root_fails") == [0, 1, 0, 0]


def test_so_does_a_failure_in_the_roots_decorated_function(job):
    message = "RuntimeError: compile_once: the root failed to build times: AssertionError: no such shape"
    assert job.each("function_fails_on_root", "error") == [message] * 4
    assert job.compiles("function_fails_on_root") == [0] * 4


def test_ranks_meet_after_a_restart_that_their_nodes_count_differently(job):
    assert job.results("restarted") == [[2]] * 4


def test_a_round_on_one_thread_leaves_the_rounds_of_another_alone(job):
    assert job.results("two_threads") == [[2], [2], [2], None]


def test_a_root_outside_the_group_is_refused(job):
    message = "ValueError: compile_root=4 is not a rank of compile_group; give one from 0 to 3"
    assert job.each("bad_root", "error") == [message] * 4


def test_rounds_leave_nothing_in_the_groups_store(job):
    assert job.results("leftovers") == [[]] * 4


def test_a_dead_root_is_an_error_after_the_groups_timeout(job):
    expected = "RuntimeError: compile_once: timed out after 2 s waiting for rank 0 to handle main"
    assert [error.partition(";")[0] for error in job.each("root_dies", "error")] == [expected] * 3
    assert job.compiles("root_dies") == [0, 0, 0]
