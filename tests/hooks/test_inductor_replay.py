"""Record and replay under the real torch.compile. A replay's timers are `--contrary`, so a tuning would show."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from cachectl import Selector, Store
from tests.hooks import compiled_runs
from tests.hooks.support import PRELUDE, printed, report, script
from tests.support import COMMAND

pytestmark = pytest.mark.frameworks

KERNELS = ("pointwise", "row_sums", "own_kernel")  # Inductor gives the reduction a second config
GRAPHS = ("product", "padded", "--option=max_autotune_gemm=True")
SIN, SUM, FILL = "triton_poi_fused_add_sin_0", "triton_red_fused_exp_sum_0", "fill_0"


def run(root, *arguments, mode="track", replay=None, strict=False, **variables):
    mode, variables = ("replay", variables | {"CACHECTL_REPLAY": replay}) if replay else (mode, variables)
    prefix = [*COMMAND, "run", "--strict", "--mode", mode, "--"] if strict else ()
    (work,) = compiled_runs.run(
        root, *arguments, mode=mode, env=variables, prefix=prefix, workload="tuned_model.py"
    )
    work.report, work.fallbacks = (
        report(root),
        re.findall("AUTOTUNE_REPLAY_FALLBACK reason=(.*)", work.stdout),
    )
    assert not work.report["unwatched"] and work.report["fallbacks"] == len(work.fallbacks), work.stderr
    return work


def assert_replays(work, original):
    assert (work.timed, work.fallbacks, work.report["warnings"], work.code) == ({}, [], [], 0), work.stderr
    assert (work.ran, work.winners) == (original.ran, original.winners) and work.report["pinned"]


def build(directory, arguments):
    """A root that was tuned in mode `track`, and a copy that then recorded. Another root chose otherwise."""
    roots = SimpleNamespace(**{name: directory / name for name in ("tracked", "recorded", "other")})
    roots.cold, roots.contrary = run(roots.tracked, *arguments), run(roots.other, *arguments, "--contrary")
    shutil.copytree(roots.tracked, roots.recorded)
    roots.warm = run(roots.recorded, *arguments, "--contrary", mode="record", strict=True)
    roots.file = roots.recorded / "recorded/default.json"
    assert all(roots.cold.ran[name] != roots.contrary.ran[name] for name in roots.cold.ran)
    return roots


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return build(tmp_path_factory.mktemp("kernels"), KERNELS)


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return build(tmp_path_factory.mktemp("graphs"), GRAPHS)


def records(file):
    stored = json.loads(file.read_text())
    return {
        name.partition("::")[2]: [each["kwargs"] for each in own.values()] for name, own in stored.items()
    }


def tunings(root):
    files = [*root.glob("inductor/*/*.best_config"), *root.glob("inductor/cache/*")]
    return {path: path.read_bytes() for path in files}


def test_winners_from_the_cache_are_recorded(kernels):
    assert (kernels.warm.timed, kernels.warm.code, kernels.warm.report["recorded"]) == ({}, 0, 3)
    found = records(kernels.file)
    assert found.keys() == {SIN, SUM, FILL}
    assert (found[SIN][0]["XBLOCK"], found[FILL][0]["BLOCK"]) == (1024, 128)


def test_a_replay_on_an_empty_cache_leaves_a_whole_build(kernels, empty):
    work = run(empty, *KERNELS, "--contrary", replay=kernels.file)
    assert_replays(work, kernels.cold)
    assert (work.report["pinned"], work.report["tunes"]) == (3, 0)
    next(empty.glob("inductor/*/*.best_config")).unlink()  # storing a pin must not fail the check
    assert_replays(run(empty, *KERNELS, "--contrary", replay=kernels.file, strict=True), kernels.cold)
    later = run(empty, *KERNELS, "--contrary", strict=True)
    assert (later.ran, later.code) == (kernels.cold.ran, 0)


def test_a_pin_overrides_a_cached_winner_and_leaves_it_there(kernels, empty):
    """The graphs are built again with the cached winners in place, so they have no other candidates."""
    shutil.copytree(kernels.other, empty)
    for directory in ("fxgraph", "aotautograd"):
        shutil.rmtree(empty / "inductor" / directory, ignore_errors=True)
    before = tunings(empty)
    assert_replays(run(empty, *KERNELS, replay=kernels.tracked, CACHECTL_RUN="pinned"), kernels.cold)
    later = run(empty, *KERNELS, strict=True)
    assert (later.ran, later.code, tunings(empty)) == (kernels.contrary.ran, 0, before)
    assert_replays(run(empty, *KERNELS, replay="run:pinned", strict=True), kernels.cold)
    assert_replays(run(empty, *KERNELS, replay=f"run:{later.report['run']}"), kernels.contrary)


def test_coordinate_descent_is_recorded_and_pinned(tmp_path):
    arguments = ("pointwise", "--option=coordinate_descent_tuning=True")
    first = run(tmp_path / "first", *arguments, mode="record")
    assert first.winners[SIN]["XBLOCK"] == 256  # which is none of its first configs
    assert_replays(run(tmp_path / "second", *arguments, "--contrary", replay=tmp_path / "first"), first)


def test_a_config_that_may_be_invalid_is_never_pinned(kernels, empty, tmp_path):
    """The block is too large for a kernel without masks, and the user has withdrawn the winner."""
    stored = json.loads(kernels.file.read_text())
    (record,) = stored[f"inductor::{SIN}"].values()
    record["kwargs"]["XBLOCK"] = 1 << 20
    del stored[f"inductor::{SUM}"]
    (file := tmp_path / "edited.json").write_text(json.dumps(stored))
    work = run(empty, *KERNELS, "--contrary", replay=file, BLOCKS="[64, 32]")
    assert work.fallbacks == ["deserialize_NotACandidate", "key_missing", "deserialize_NotACandidate"]
    assert work.winners == kernels.contrary.winners | {FILL: {"BLOCK": 32, "warps": 4}}


def test_a_pin_that_does_not_compile_is_a_fallback(kernels, empty, tmp_path):
    (file := tmp_path / "edited.json").write_text(kernels.file.read_text().replace("1024", "1000"))
    work = run(empty, "pointwise", "--contrary", replay=file)
    assert (work.fallbacks, work.ran["pointwise"]) == (
        ["compile_CompilationError"],
        kernels.contrary.ran["pointwise"],
    )


def test_a_backward_graph_and_winners_that_are_built_into_a_graph(tmp_path):
    arguments, other = ("trained", "--option=triton.autotune_at_compile_time=True"), tmp_path / "other"
    first = run(tmp_path / "first", *arguments, mode="record")
    assert run(other, *arguments, "--contrary").ran != first.ran and first.report["recorded"] == 2
    for strict in (False, True):
        work = run(other, *arguments, "--contrary", replay=tmp_path / "first", strict=strict)
        assert (work.ran, work.timed, work.code, work.report["pinned"]) == (first.ran, {}, 0, 2)


def test_a_cached_winner_without_a_pin_fails_strict_mode(kernels, empty, tmp_path):
    shutil.copytree(kernels.tracked, empty)
    with pytest.raises(AssertionError, match=f"strict mode: {SIN} would be tuned instead of replayed"):
        run(empty, "pointwise", replay=tmp_path / "absent.json", strict=True)
    assert report(empty)["fallbacks"] == 1


def test_the_choices_in_cached_graphs_are_recorded(graphs):
    assert graphs.cold.timed.keys() == {"configs", "choices", "others"}
    assert (graphs.warm.timed, graphs.warm.graphs, graphs.warm.code) == ({}, 0, 0)
    found = records(graphs.file)
    assert found["padding"] == [{"choice": True}] and found["fusion"]
    assert all(each["choice"].startswith("triton_mm: ") for each in found["mm"])


@pytest.mark.parametrize("source", ["a file", "a bundle from mode track"])
def test_a_graph_is_built_with_the_pinned_choices(graphs, empty, tmp_path, source):
    bundle = tmp_path / "used.parquet"
    Store(graphs.tracked).export(bundle, Selector(used_by="last"))
    work = run(empty, *GRAPHS, "--contrary", replay=graphs.file if source == "a file" else bundle)
    assert_replays(work, graphs.cold)
    assert work.report["pinned"] == graphs.warm.report["recorded"]


def test_a_graph_with_other_choices_is_passed_over_and_stays(graphs, empty):
    shutil.copytree(graphs.other, empty)
    before = tunings(empty)
    work = run(empty, *GRAPHS, "--contrary", replay=graphs.recorded)
    assert_replays(work, graphs.cold)
    details = {miss["detail"] for miss in work.report["misses"]}
    assert "the cached graph is built with other choices than the pins" in details
    assert_replays(run(empty, *GRAPHS, "--contrary", replay=graphs.recorded, strict=True), graphs.cold)
    later = run(empty, *GRAPHS, strict=True)
    assert (later.ran, later.code) == (graphs.contrary.ran, 0) and before.items() <= tunings(empty).items()


def test_a_cached_graph_hits_with_its_own_pins_and_falls_back_without(graphs, kernels, empty):
    shutil.copytree(graphs.tracked, empty)
    work = run(empty, *GRAPHS, "--contrary", replay=graphs.file, strict=True)
    assert_replays(work, graphs.cold)
    unpinned = run(empty, *GRAPHS, replay=kernels.file)
    assert unpinned.fallbacks == ["key_missing"] * work.report["pinned"] and not unpinned.graphs


def test_a_cache_from_a_job_without_hooks_is_recorded_whole(graphs, empty):
    compiled_runs.run(empty, *GRAPHS, mode=None, workload="tuned_model.py")
    work = run(empty, *GRAPHS, "--contrary", mode="record")
    assert not work.timed and records(empty / "recorded/default.json") == records(graphs.file)


def test_what_cannot_be_pinned_is_a_fallback(kernels, empty):
    for graphs_built in (1, 0):
        work = run(empty, "pointwise", "--option=benchmark_combo_kernel=True", replay=kernels.file)
        assert "unsupported" in work.fallbacks and work.graphs == graphs_built


def test_a_running_program_can_replay_for_a_while(kernels, empty):
    code = f"""
        import cachectl.hooks, torch, tuned_model
        from tuned_model import CachingAutotuner, compiled_model, launched

        compiled_model.install_stub_gpu()
        tuned_model.fake_the_timers(True)
        function, is_watched = torch.compile(tuned_model.pointwise), []
        os.environ["CACHECTL_REPLAY"] = {str(kernels.file)!r}
        for mode in ("track", "replay", "track"):
            cachectl.hooks.install(mode)
            function(torch.rand(64, 4096))
            is_watched.append(hasattr(CachingAutotuner.run, "__wrapped__"))
        print(json.dumps([launched, is_watched]))
    """
    own, pinned = kernels.contrary.ran["pointwise"], kernels.cold.ran["pointwise"]
    assert printed(script(empty, code, PRELUDE, mode="track")) == [own + pinned + own, [False, True, False]]
