"""Slowdowns planted in the real Triton's kernels, found by comparing runs."""

import shutil

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.comparing.support import SPILLING_EDIT
from tests.hooks.support import block, clone, edited_workloads, tunings
from tests.support import cachectl

pytestmark = pytest.mark.frameworks
GATE = ("--fail-if-slower", "10%")


def run(root, name, mode, **options):
    env = {"CACHECTL_RUN": name, "CACHECTL_REPLAY": "run:good"}
    return workloads.run(root, "scale", mode=mode, env=env, **options)


def diff(root, a, b, *options, code=0):
    return cachectl("diff", a, b, "--root", root, *options, code=code)


def causes(change):
    return {cause["kind"]: (cause["a"], cause["b"]) for cause in change["causes"]}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """After the run `good`, in which BLOCK=128 won with 1 ms."""
    root = tmp_path_factory.mktemp("good") / "root"
    run(root, "good", "validate")
    return root


@pytest.fixture
def root(good, tmp_path):
    return clone(good, tmp_path / "root")


@pytest.fixture(scope="module")
def spilled(good, tmp_path_factory):
    """After an edit that makes the kernel spill: one replay that times it, and one that does not."""
    directory = tmp_path_factory.mktemp("spilled")
    root, edited = clone(good, directory / "root"), edited_workloads(directory, *SPILLING_EDIT)
    result = run(root, "timed", "replay,validate", directory=edited, latency=1.6)
    assert (result.winners, result.compiled) == ({"scale": 128}, {"scale": 1})
    run(root, "untimed", "replay", directory=edited)
    return root


def test_a_spill_is_named_as_the_cause(spilled):
    found = diff(spilled, "run:good", "run:timed", *GATE, "--json", code=3).json
    tuning, kernel = found["changed"]
    assert (tuning["ratio"], found["gate"]["slower"]) == (1.6, [tuning["b"]["id"]])
    before, after = causes(tuning)["spills"]
    assert before == 0 < after == tuning["b"]["stack_bytes"] == kernel["b"]["stack_bytes"]
    assert {"code", "registers"} <= causes(tuning).keys() and not {"winner", "gpu"} & causes(tuning).keys()
    assert kernel["what"] == ["code", "resources"]
    for style in ([], ["--markdown"]):
        text = diff(spilled, "run:good", "run:timed", *style).out
        assert "new spills" in text and f"0 -> {after:,} bytes of stack" in text


def test_timing_a_pinned_config_stores_no_winner(good, spilled):
    def stored(root):
        return [(e.id, e.config, e.latency_ms) for e in Store(root).ls(Selector(kind=["*-autotune"]))]

    assert stored(spilled) == stored(good) and len(stored(good)) == 1


def test_other_code_that_was_not_timed_cannot_pass(spilled):
    assert "replay,validate" in diff(spilled, "run:good", "run:untimed", *GATE, code=125).err
    # The cache still has the old tuning and its latency, beside the edited kernel.
    assert "was not timed again" in diff(spilled, "run:good", "live", *GATE, code=125).err


def test_a_gate_passes_within_its_limit_and_on_a_speedup(spilled):
    diff(spilled, "run:good", "run:timed", "--fail-if-slower", "60%")
    assert "1 timed on both sides" in diff(spilled, "run:timed", "run:good", *GATE).out


def test_a_kind_also_selects_the_configs_pinned_for_it(spilled):
    assert "(1.60x)" in diff(spilled, "run:good", "run:timed", "--kind", "*-autotune", *GATE, code=3).out


def test_any_stage_that_both_sides_keep_can_be_shown(spilled):
    assert "st.global" in diff(spilled, "run:good", "run:timed", "--source").out
    text = diff(spilled, "run:good", "run:timed", "--stage", "ttgir").out
    assert '"tt.reduce"' in text and "loc(" not in text and text.count("+++ b/scale") == 1
    assert "llir, ptx" in diff(spilled, "run:good", "run:timed", "--stage", "sass", code=1).err


def test_a_changed_winner_is_named_as_the_cause_although_the_cache_has_lost_the_old_one(root):
    run(root, "bad", "validate", fastest=256, latency=1.3)
    assert block(tunings(root)["scale"]) == 256
    found = diff(root, "run:last~1", "run:last", *GATE, "--json", code=3).json
    change = found["changed"][0]
    assert (change["what"], change["ratio"]) == (["config", "latency"], 1.3)
    assert causes(change)["winner"] == ({"BLOCK": 128, "num_warps": 2}, {"BLOCK": 256, "num_warps": 4})
    assert not {"code", "compiler", "spills"} & causes(change).keys()
    text = diff(root, "run:good", "run:bad").out
    assert "another winner" in text and "the old one takes 1.95 ms now" in text


def test_another_gpu_is_named_as_the_cause(root):
    run(root, "moved", "replay,validate", gpu_name="Small GPU", latency=2)
    (change,) = diff(root, "run:good", "run:moved", "--json").json["changed"]
    assert causes(change) == {"gpu": ("Stub GPU", "Small GPU")}


def test_a_warm_run_equals_the_cold_one_and_passes_but_a_job_that_never_ran_does_not(root, tmp_path):
    Store(root).export(bundle := tmp_path / "main.parquet")
    for baseline in (bundle, "run:good"):
        assert "nothing was timed" in diff(root, baseline, "live", *GATE, code=125).err
    assert run(root, "warm", "track").idle
    diff(root, "run:good", "run:warm", "--check")
    for baseline, job in (("run:good", "run:warm"), (bundle, "run:warm"), (bundle, "live")):
        assert "1 unchanged" in diff(root, baseline, job, *GATE).out


def test_what_a_run_used_and_is_gone_is_named_and_fails_a_check(root):
    shutil.rmtree(root / "triton")
    outcome = diff(root, "run:good", "run:good", "--check", code=1)
    assert "could not be compared" in outcome.err and "no longer hold" in outcome.err
