"""`CACHECTL_FROM` with all three tuners: only the candidates that were best before are compiled and timed."""

import json

import pytest

from cachectl import Store
from cachectl.bundle import arrow
from tests import workloads
from tests.hooks.support import block, clone, edited_workloads, report, said, tunings
from tests.support import cachectl

pytestmark = pytest.mark.frameworks

STORED = ("double", "scale", "gems_copy")
TUNED = (
    *STORED,
    "offset",
)


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """256 won, ahead of 64 and 128 in that order."""
    root = tmp_path_factory.mktemp("earlier") / "root"
    workloads.run(root, *TUNED, mode="record", fastest=256)
    Store(root).export(root.parent / "earlier.parquet")
    return root.parent / "earlier.parquet"


@pytest.fixture(scope="module")
def shortlisted(earlier, tmp_path_factory):
    """After the upgrade 64 is the fastest."""
    root = tmp_path_factory.mktemp("shortlisted") / "root"
    return root, run_from(earlier, root, *TUNED, fastest=64)


def run_from(state, root, *steps, top=2, mode="track", **options):
    return workloads.run(
        root, *steps, mode=mode, env={"CACHECTL_FROM": state, "CACHECTL_TOP": top}, **options
    )


def test_every_candidates_timing_is_kept_and_travels_in_bundles(earlier):
    for name in STORED:
        root = earlier.parent / "root"
        shown = cachectl("show", "--root", root, tunings(root)[name].id, "--json").json
        assert [each["latency_ms"] for each in shown["candidates"]] == [1.0, 1.5, 1.5]
    rows = arrow.load("parquet").ParquetFile(earlier).read(["kind", "function", "candidates"]).to_pylist()
    with_candidates = {(row["kind"], row["function"]): row["candidates"] for row in rows if row["candidates"]}
    for name, kind in zip(STORED, ("tilelang-autotune", "triton-autotune", "flaggems-timings"), strict=True):
        best, *others = with_candidates[kind, name]
        assert 256 in json.loads(best["config"]).values() and (best["latency_ms"], len(others)) == (1.0, 2)


def test_only_the_best_are_compiled_and_jobs_without_hooks_use_the_result(shortlisted):
    root, result = shortlisted
    assert result.compiled == result.timed == dict.fromkeys(TUNED, 2) and not said(result)
    assert result.winners == dict.fromkeys(TUNED, 64) and report(root)["shortlisted"] == 4
    assert all(tunings(root)[name].to_json()["shortlisted"] for name in STORED)
    unhooked = workloads.run(root, *STORED)
    assert unhooked.idle and unhooked.winners == dict.fromkeys(STORED, 64)
    assert not Store(root).verify().problems


def test_only_a_full_validation_sweeps_the_rest(shortlisted, empty):
    root = clone(shortlisted[0], empty)
    pending = workloads.run(root, *STORED, mode="validate", env={"CACHECTL_VALIDATE": "pending"}, fastest=128)
    assert not pending.compiled and pending.winners == dict.fromkeys(STORED, 64)
    assert all(
        tunings(root)[name].fact("shortlisted") and tunings(root)[name].fact("validated") for name in STORED
    )

    full = workloads.run(root, *STORED, mode="validate", fastest=128)
    assert full.compiled == dict.fromkeys(STORED, 1)
    assert [(block(tunings(root)[name]), tunings(root)[name].fact("shortlisted")) for name in STORED] == [
        (128, None)
    ] * 3


def test_a_new_candidate_is_timed_and_one_that_was_left_out_before_is_not(shortlisted, empty, tmp_path):
    Store(shortlisted[0]).export(tmp_path / "listing.parquet", files=False)
    edited = edited_workloads(tmp_path, "meter.py", "(64, 128, 256)", "(64, 128, 256, 512)")
    result = run_from(tmp_path / "listing.parquet", empty, *STORED, top=1, directory=edited, fastest=512)
    assert result.compiled == dict.fromkeys(STORED, 2) and result.winners == dict.fromkeys(STORED, 512)


def test_a_later_shortlist_can_be_longer_and_another_gpu_model_gets_a_full_sweep(earlier, empty, tmp_path):
    run_from(earlier, tmp_path / "first", "scale", top=1)
    assert run_from(tmp_path / "first", empty, "scale", top=2, fastest=64).winners == {"scale": 64}
    pending = {"CACHECTL_VALIDATE": "pending"}
    moved = workloads.run(empty, "scale", mode="validate", env=pending, gpu_name="Other GPU", fastest=128)
    assert moved.winners == {"scale": 128} and not tunings(empty)["scale"].fact("shortlisted")


def test_a_strict_validation_does_not_take_a_refusal_for_a_failed_compile(shortlisted, empty):
    root = clone(shortlisted[0], empty)
    result = workloads.run(root, *STORED, mode="validate", env={"CACHECTL_STRICT": 1}, swallow=True)
    assert list(result.errors) == list(STORED) and all("strict mode" in e for e in result.errors.values())
    assert all(tunings(root)[name].fact("shortlisted") for name in STORED)


def test_if_no_shortlisted_candidate_works_all_are_swept(earlier, empty):
    result = run_from(earlier, empty, *STORED, top=1, mode="validate", broken=256)
    assert result.winners == dict.fromkeys(STORED, 128) and report(empty)["shortlisted"] == 0


def test_after_an_edit_the_cache_itself_is_the_earlier_state(warm, tmp_path):
    edited = edited_workloads(tmp_path, "kernels_triton.py", "* 3.0", "* 4.0")
    assert run_from("live", warm, "scale", "scale:64", top=1, directory=edited).timed == {"scale": 1 + 3}


def test_a_validated_sweep_keeps_the_earlier_winner_unless_it_is_beaten(earlier, empty):
    assert run_from(earlier, empty, "scale", mode="validate", fastest=64, gap=0.02).winners == {"scale": 256}


def test_a_cache_made_without_hooks_serves_too(empty, tmp_path):
    workloads.run(tmp_path / "plain", "scale")
    result = run_from(tmp_path / "plain", empty, "scale", top=1)
    assert result.timed == {"scale": 1} and "does not name the GPU" in said(result)[0]


@pytest.mark.parametrize(
    ("state", "options", "warning"),
    [
        (None, {"gpu_name": "Other GPU"}, "only for Stub GPU, so it is swept in full"),
        ("/no/such.parquet", {}, "cannot use CACHECTL_FROM"),
        (None, {"top": "few"}, "CACHECTL_TOP='few' is ignored"),
    ],
)
def test_what_cannot_be_used_costs_one_warning_and_a_full_sweep(earlier, empty, state, options, warning):
    result = run_from(state or earlier, empty, "scale", **options)
    assert result.timed == {"scale": 3} and [warning in line for line in said(result)] == [True]
