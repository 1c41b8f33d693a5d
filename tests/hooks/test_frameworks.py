"""All three frameworks through every mode. These fail when a private name that an adapter uses has moved.

A process takes seconds to import them, so each one here does as much as it can.
"""

import json
import os
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from cachectl import Selector, Store
from cachectl.runs import logs
from tests import workloads
from tests.hooks.support import (
    PRELUDE,
    block,
    clone,
    markers,
    printed,
    read_only_copy,
    reasons,
    report,
    said,
    script,
    tunings,
)
from tests.support import COMMAND, cachectl, database_of, digests, one, tree

pytestmark = pytest.mark.frameworks

TUNED = ("double", "scale", "gems_copy", "gems_square")
STORED = (*TUNED, "increment", "fill", "unchecked")  # also without the hooks
EVERYTHING = (*STORED, "clear", "offset", "single")
WITH_WINNERS = (*TUNED, "unchecked", "clear", "offset")


def tilelang_is_at_least(release):
    """Asked inside tests, so that this file can be collected where no framework is installed."""
    return Version(version("tilelang")) >= Version(release)


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    """A recorded warm-up in which contention made 64 win everywhere."""
    root = tmp_path_factory.mktemp("cold") / "root"
    env = {"CACHECTL_RUN": "cold", "CACHECTL_MAX_WORKERS": "1"}
    return root, workloads.run(root, *EVERYTHING, mode="warmup,record", env=env, fastest=64)


@pytest.fixture
def root(cold, empty):
    return clone(cold[0], empty)


@pytest.fixture(scope="module")
def validated(cold, tmp_path_factory):
    """The same after a validation on an idle GPU, where 256 is faster."""
    root = clone(cold[0], tmp_path_factory.mktemp("validated") / "root")
    return root, workloads.run(root, *STORED, mode="validate", fastest=256, latency=0.5)


def stored_winners(root):
    with Store(root).open() as live:
        kinds = ("tilelang-autotune", "triton-autotune", "flaggems-config", "flaggems-timings")
        return {entry.id: entry.digest for entry, _ in live.read(live.entries()) if entry.kind in kinds}


def test_the_report_agrees_with_the_frameworks_own_counts(cold):
    root, result = cold
    seen = report(root, "cold")
    assert (seen["unwatched"], seen["warnings"], said(result)) == ([], [], [])
    assert seen["compiles"] == sum(result.compiled.values()) + result.modules
    assert seen["tunes"] == len(result.timed) == len(WITH_WINNERS)
    assert seen["seconds"]["compiling"] > 0 and seen["seconds"]["tuning"] > 0
    assert {miss["reason"] for miss in seen["misses"]} == {"first time"}


def test_names_and_the_gpu_survive_export_and_import(root, tmp_path):
    Store(root).export(tmp_path / "all.parquet")
    Store(tmp_path / "new").import_(tmp_path / "all.parquet")
    tuning = tunings(tmp_path / "new")["double"]
    assert (tuning.name, tuning.label, tuning.gpu, tuning.fact("sm_count")) == (
        "main",
        "double(4096)",
        "Stub GPU",
        132,
    )
    assert "double(4096)" in cachectl("ls", "--root", tmp_path / "new").out
    removed = Store(tmp_path / "new").invalidate("increment").remove
    layers = {"tilelang-kernel", "tilelang-binary"} if tilelang_is_at_least("0.1.12") else {"tilelang-kernel"}
    assert {(entry.kind, entry.label) for entry in removed} == {(kind, "increment(4096)") for kind in layers}
    assert tuning.id in {entry.id for entry in Store(tmp_path / "new").invalidate("double").remove}


def test_losers_are_the_kernels_that_a_cold_run_does_not_need(cold):
    losers = Store(cold[0]).prune(losers=True, dry_run=True).remove
    # `unchecked` builds the same programs as `double`, so the two share their candidates.
    assert sorted(entry.function for entry in losers) == sorted((*TUNED, "clear", "offset") * 2)
    assert not [entry for entry in losers if entry.arguments.endswith("=64")]


def test_what_a_cold_run_needs_is_all_that_a_strict_run_needs(cold, empty, tmp_path):
    Store(cold[0]).export(tmp_path / "needed.parquet", Selector(used_by="cold"))
    Store(empty).seed(tmp_path / "needed.parquet")
    kernels = [entry.function for entry in Store(empty).ls(Selector(kind=["triton-kernel"]))]
    assert [kernels.count(name) for name in ("scale", "gems_copy", "clear")] == [1, 1, 1]
    result = workloads.run(empty, *EVERYTHING, prefix=[*COMMAND, "run", "--strict", "--"])
    assert result.idle and set(result.winners.values()) == {64} and not said(result)
    needed_warm = logs.needed_by(str(empty / ".cachectl"), "last")
    unused = {entry.function or entry.kind for entry in Store(empty).ls() if entry.id not in needed_warm}
    assert unused == {"recorded-config"}


def test_validate_corrects_the_winner_on_disk_without_compiling(cold, validated):
    root, result = validated
    assert all(tunings(cold[0])[name].fact("contended") for name in TUNED)
    assert not result.compiled and set(result.winners.values()) == {256}
    for name in TUNED:
        entry = tunings(root)[name]
        assert (block(entry), entry.latency_ms) == (256, 0.5)
        assert (entry.fact("contended"), entry.fact("validated")) == (False, True)
    changes = {
        each["name"]: (each["old"]["stored_latency_ms"], each["old"]["latency_ms"], each["new"]["latency_ms"])
        for each in report(root)["validations"]
    }
    assert (
        changes == dict.fromkeys((*TUNED, "unchecked"), (1.0, 0.75, 0.5)) and report(root)["corrected"] == 5
    )
    third = workloads.run(root, *TUNED)
    assert third.idle and third.winners == dict.fromkeys(TUNED, 256)
    assert not Store(root).verify().problems


def test_a_tuning_without_checks_is_never_shown_as_validated(validated):
    listed = cachectl("ls", "--root", validated[0], "--kind", "tilelang-autotune", "--json").json
    states = {entry["function"]: (entry["validated"], entry["config"]["block"]) for entry in listed}
    assert (states["unchecked"], states["double"]) == ((False, 256), (True, 256))


def test_noise_keeps_every_winner_and_one_undo_takes_the_run_back(root):
    before = digests(root)
    workloads.run(root, *TUNED, mode="validate", fastest=256, gap=0.02, latency=2)
    for name in TUNED:
        assert (block(tunings(root)[name]), tunings(root)[name].latency_ms) == (64, pytest.approx(2.04))
    assert not Store(root).undo().skipped
    assert digests(root) == before and tunings(root)["double"].fact("contended")


def test_replay_with_validate_times_the_pinned_configs_and_stores_nothing(root):
    before = stored_winners(root)
    env = {"CACHECTL_REPLAY": "run:last"}
    result = workloads.run(root, *WITH_WINNERS, mode="replay,validate", env=env, fastest=256)
    assert set(result.winners.values()) == {64} and not result.compiled and not markers(result)
    assert stored_winners(root) == before
    found = Store(root).diff("run:cold", "run:last", fail_if_slower=0.1)
    assert {each.b.function: each.ratio for each in found.gate.slower} == dict.fromkeys(WITH_WINNERS, 1.5)
    # The first run was a warm-up, and nothing else differs.
    assert {cause.kind for each in found.changed for cause in each.causes} == {"busy", "timer"}
    assert not any("code" in each.unknown for each in found.changed)


def test_replay_beats_warm_caches_and_leaves_them_unchanged(validated, empty):
    root = clone(validated[0], empty)
    before, database = stored_winners(root), database_of(root).read_bytes()
    result = workloads.run(root, *EVERYTHING, mode="replay", env={"CACHECTL_STRICT": "1"})
    assert result.idle and result.winners == dict.fromkeys((*WITH_WINNERS, "single"), 64)
    assert (stored_winners(root), database_of(root).read_bytes()) == (before, database)
    kernels = json.loads((root / "recorded" / "default.json").read_text())
    assert {"triton.runtime.autotuner::gems_square", "kernels_flaggems::gems_copy"} <= kernels.keys()


def test_a_running_program_switches_between_states(cold, validated, empty, tmp_path):
    """The hooks come after the kernels have run, and each undo gives the stored winners back.

    Then, with the hooks on, a warm launch runs none of their code.
    """
    root, bundle = clone(validated[0], empty), tmp_path / "cold.parquet"
    Store(cold[0]).export(bundle, Selector(kind=["tilelang", "triton", "flaggems"]))
    shutil.rmtree(root / "recorded")
    Store(root).snapshot("validated")
    code = f"""
        import cachectl.hooks
        seen = [steps(*{TUNED})]
        import tilelang, triton
        patched = lambda: [triton.compile, triton.runtime.Autotuner.check_disk_cache, tilelang.compile]
        before = patched()
        for state in ({str(bundle)!r}, "validated", {str(cold[0] / "recorded")!r}):
            os.environ["CACHECTL_REPLAY"] = state
            undo = cachectl.hooks.install("replay")
            seen.append(steps(*{TUNED}))
            undo()
        seen.append(steps(*{TUNED}))
        restored, files = patched() == before, set()
        cachectl.hooks.install("track")
        steps(*{STORED})
        sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
        steps(*{STORED})
        sys.setprofile(None)
        ours = [file for file in files if file.startswith(cachectl.__path__[0])]
        assert any("triton" in file for file in files) and not ours, f"on the path of a warm launch: {{ours}}"
        print(json.dumps([seen, meter.timed, meter.compiled, restored]))
    """
    done = script(root, code, PRELUDE)
    assert printed(done) == [[[block] * 4 for block in (256, 64, 256, 64, 256)], {}, {}, True]
    assert (markers(done), said(done)) == ([], [])


def test_every_tuner_falls_back_when_the_recorded_winner_does_not_compile(root):
    steps = ("double", "scale", "gems_copy")
    cachectl("invalidate", "--root", root, "double", "unchecked", "scale")
    cachectl("invalidate", "--root", root, "gems_copy", "--kind", "triton-kernel")
    result = workloads.run(root, *steps, mode="replay", broken=64, fastest=256)
    assert markers(result) == ["compile_OutOfResources"] * 3 and result.winners == dict.fromkeys(steps, 256)
    assert {name: block(tunings(root)[name]) for name in steps} == result.winners
    assert reasons(root)["tilelang-autotune", "double"] == {"invalidated"}
    assert reasons(root)["flaggems-config", "gems_copy"] == {"damaged"}


def test_a_warm_run_notes_the_use_of_many_rows(root):
    code = """
        shapes = [f"gems_copy:{16 * n}" for n in range(1, 9)]
        steps(*shapes)
        import cachectl.hooks, kernels_flaggems
        kernels_flaggems.forget()
        cachectl.hooks.install("track")
        steps(*shapes)
    """
    script(root, code, PRELUDE)
    rows = Store(root).ls(Selector(["gems_copy"], kind=["flaggems"], used_by="last"))
    assert len(rows) == 16 and all(row.function == "gems_copy" and row.last_used for row in rows)


def test_a_damaged_binary_and_database_are_rebuilt(root):
    for entry in Store(root).ls("increment"):
        if entry.kind.startswith("tilelang"):
            os.truncate(max(Path(entry.path).iterdir(), key=os.path.getsize), 100)
    database_of(root).write_bytes(b"no database" * 1000)
    result = workloads.run(root, "increment", "gems_copy", mode="track")
    assert (result.compiled, result.timed) == ({"increment": 1}, {"gems_copy": 3})
    assert reasons(root) == {
        ("tilelang-kernel", "increment"): {"damaged"},
        ("flaggems-config", "gems_copy"): {"damaged"},
    }
    assert not Store(root).verify().problems and one(root, "flaggems-config").function == "gems_copy"


def test_a_read_only_cache_gives_one_warning_and_the_job_runs(root):
    for directory in root.glob("tilelang/**/.staging"):  # as after `seed`
        directory.rename(directory.with_name("unknown"))
    steps = (*TUNED, "double:512", "scale:77", "gems_copy:77")
    with read_only_copy(root) as (copy, stranger):
        before = tree(copy, own_files=True)
        result = workloads.run(
            copy, *steps, mode="track", prefix=stranger, env={"HOME": copy, "XDG_CACHE_HOME": None}
        )
        assert tree(copy, own_files=True) == before
    assert list(result.winners.values()) == [64] * 4 + [128] * 3
    assert len(said(result)) == 1 and "Traceback" not in result.stderr + result.stdout


def test_tilelangs_other_ways_to_compile_and_tune(root):
    code = """
        import kernels_tilelang as k, tilelang
        from tilelang.autotuner import AutoTuner
        import cachectl.hooks

        def factory(n):
            def made(block=64):
                return k.affine(n, block, 2.0, 0.0)
            return AutoTuner.from_kernel(made, k.CONFIGS).set_compile_args(out_idx=[1], **k.CPU).run().config

        seen = [k.block_of(k.double(4096, block=256).prim_func), factory(4096)]
        undo = cachectl.hooks.install("replay")
        meter.options.fastest = 256
        seen += [k.double(n=4096).config, factory(4096)]
        undo()
        os.environ["CACHECTL_STRICT"] = "1"
        cachectl.hooks.install("track")
        for switch in (tilelang.enable_cache, tilelang.disable_cache):
            switch()
            try:
                tilelang.compile(k.affine(64, 64, 9.0, 9.0), **k.CPU)
            except Exception as error:
                seen.append(str(error).partition(";")[0])
        print(json.dumps([seen, sum(meter.timed.values()), meter.compiled]))
    """
    seen, timed, compiled = printed(script(root, code, PRELUDE, mode="record"))
    assert (seen[:4], timed, compiled) == ([256, {"block": 128}, {"block": 64}, {"block": 128}], 3, {})
    assert seen[4:] == [
        "strict mode: main would be compiled (first time)",
        "strict mode: main would be compiled (not cacheable: tilelang's disk cache is off)",
    ]
    assert tunings(root)["made"].label == "made(n=4096)"
