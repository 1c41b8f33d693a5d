"""torch.compile with kernels that really run. The workload checks each result."""

import shutil

import pytest

from cachectl import Selector, Store
from tests.hooks.compiled_runs import STRICT, is_idle, run
from tests.hooks.support import report, said
from tests.support import COMMAND

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks, pytest.mark.usefixtures("real_gpu")]

PROGRAMS = {
    "default": ["--train"],
    "dynamic reduction": ["--reduce", "--size=2048", "--dynamic"],
    "max-autotune": ["--option=max_autotune=True", "--option=coordinate_descent_tuning=True"],
    "CUDA graphs": ["--option=triton.cudagraphs=True"],
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_new_machine_starts_warm_from_a_bundle_and_from_a_remote(program, tmp_path):
    arguments, first, remote = ["--gpu", *PROGRAMS[program]], tmp_path / "first", tmp_path / "remote"
    team = {"CACHECTL_REMOTE": remote, "CACHECTL_PUSH": 1}
    (cold,) = run(first, *arguments, env=team, prefix=[*COMMAND, "run", "--"])
    assert cold.error is None and cold.graphs and not report(first)["warnings"], cold.stderr
    Store(first).export(tmp_path / "used.parquet", Selector(used_by="last"))
    shutil.rmtree(first)
    Store(tmp_path / "seeded").seed(tmp_path / "used.parquet")
    for root, variables in (("seeded", {}), ("empty", {"CACHECTL_REMOTE": remote})):
        (work,) = run(tmp_path / root, *arguments, env=variables, prefix=STRICT)
        assert is_idle(work) and work.code == 0 and not said(work), work.stderr
        assert not Store(tmp_path / root).verify().problems and not first.exists()


def test_strict_fails_only_while_an_invalidated_kernel_is_missing(tmp_path):
    root, kernel = tmp_path / "root", "triton_poi_fused_add_sin_1"
    arguments = ["--gpu", "--option=compile_threads=1"]  # so that the workload sees each compile
    run(root, *arguments)
    Store(root).invalidate(Selector([kernel]))
    assert run(root, *arguments, prefix=STRICT)[0].code == 3
    assert set(run(root, *arguments)[0].compiled) == {kernel}
    (work,) = run(root, *arguments, prefix=STRICT)
    assert is_idle(work) and work.code == 0


def test_a_replay_on_an_empty_cache_times_nothing_and_runs_the_recorded_winners(tmp_path):
    """The recording's timers prefer what is slowest, which a new tuning would not choose."""
    arguments = [
        "--gpu",
        "pointwise",
        "product",
        "--option=max_autotune_gemm=True",
        "--option=compile_threads=1",
    ]
    first, second, workload = tmp_path / "first", tmp_path / "second", "tuned_model.py"
    (recorded,) = run(first, *arguments, "--contrary", mode="record", workload=workload)
    (replayed,) = run(second, *arguments, mode="replay", env={"CACHECTL_REPLAY": first}, workload=workload)
    assert recorded.timed["configs"] and recorded.timed["choices"] and not replayed.timed
    assert (replayed.winners, replayed.results) == (recorded.winners, recorded.results)
    found = report(second)
    assert (found["pinned"], found["fallbacks"], found["tunes"]) == (report(first)["recorded"], 0, 0)
