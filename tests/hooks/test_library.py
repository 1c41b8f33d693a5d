"""A program in the styles of real libraries sees under every mode what it sees without the hooks."""

import pytest

from cachectl import Selector, Store
from tests import workloads
from tests.hooks.support import clone, markers, report, said
from tests.support import cachectl

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def cold(tmp_path_factory):
    root = tmp_path_factory.mktemp("library") / "root"
    return root, workloads.run(root, "library", mode="warmup,record", env={"CACHECTL_RUN": "cold"})


def test_every_mode_seed_and_fetch_gives_the_results_of_an_unhooked_run(cold, tmp_path):
    plain = workloads.run(tmp_path / "plain", "library", env={"TRITON_CACHE_AUTOTUNING": None})
    assert [each["output"] for each in plain.winners["factories"]] == [[3, 12285], [-3, -12285]]
    results = {"warmup,record": cold[1]}
    Store(cold[0]).export(tmp_path / "used.parquet", Selector(used_by="cold"))
    Store(tmp_path / "seeded").seed(tmp_path / "used.parquet")
    Store(cold[0]).push(tmp_path / "remote")
    team = {"CACHECTL_REMOTE": tmp_path / "remote"}
    for name, env in (("seeded", {}), ("fetched", team)):
        results[name] = workloads.run(tmp_path / name, "library", mode="track", env=env)
        assert results[name].idle and not report(tmp_path / name)["misses"]
    results["validate"] = workloads.run(tmp_path / "fetched", "library", mode="validate", env=team)
    assert not results["validate"].compiled and report(tmp_path / "fetched")["validated"] >= 7
    # The file alone, as from a repository; and the stored tunings alone, which lack the one with supply_prog.
    (tmp_path / "pins.json").write_bytes((cold[0] / "recorded" / "default.json").read_bytes())
    Store(cold[0]).export(tmp_path / "tunings.parquet", Selector(kind=["*-autotune"]))
    env = {"CACHECTL_REPLAY": cold[0] / "recorded"}
    results["replay"] = workloads.run(tmp_path / "empty", "library", mode="replay", env=env, fastest=256)
    assert not results["replay"].timed and not markers(results["replay"])
    for name, result in results.items():
        assert (result.winners, said(result)) == (plain.winners, []), name
    for source, steps in (
        ("pins.json", ["factories", "fastest_list"]),
        ("tunings.parquet", list(plain.winners)),
    ):
        steps = [step for step in steps if step != "supplied" or source == "pins.json"]
        env = {"CACHECTL_REPLAY": tmp_path / source, "CACHECTL_STRICT": "1"}
        result = workloads.run(tmp_path / "empty", *steps, mode="replay", env=env, fastest=256)
        assert result.idle and result.winners == {step: plain.winners[step] for step in steps}


def test_a_used_only_bundle_has_the_candidates_that_were_asked_for_again_and_no_other(cold):
    needed = Store(cold[0]).ls(Selector(used_by="cold", kind=["*-kernel"]))
    shifts = sorted(entry.arguments for entry in needed if "addend=1.0" in entry.arguments)
    assert shifts == ["addend=1.0, n=4096, block=128", "addend=1.0, n=4096, block=64"]
    assert not [entry for entry in needed if "make_scale" in entry.qualname]
    blocks = sorted(entry.arguments.rpartition("=")[2] for entry in needed if entry.family == "triton")
    assert blocks == ["128", "128", "256"]


def test_losers_are_the_candidates_that_neither_won_nor_were_asked_for_again(cold):
    losers = Store(cold[0]).prune(losers=True, dry_run=True).remove
    blocks = sorted(entry.arguments.rpartition(", ")[2] for entry in losers)
    assert blocks == ["BLOCK=64", "block=256", "block=64"]
    assert not [entry for entry in Store(cold[0]).ls(Selector(used_by="cold")) if entry in losers]


def test_namesakes_are_not_each_others_reason_or_successor(cold):
    misses = [miss for miss in report(cold[0], "cold")["misses"] if miss["kind"] == "tilelang-autotune"]
    firsts = [(miss["qualname"].partition(".")[0], miss["reason"]) for miss in misses[:3]]
    assert firsts == [
        ("make_scale", "first time"),
        ("make_scale", "first time"),
        ("make_shift", "first time"),
    ]
    assert not [entry for entry in Store(cold[0]).ls() if entry.superseded]


def test_tables_tell_namesakes_apart_by_names_that_select_them(cold, empty, tmp_path):
    Store(cold[0]).export(tmp_path / "all.parquet")
    Store(empty).import_(tmp_path / "all.parquet")
    listing = cachectl("ls", "--root", empty, "--kind", "*-autotune", "--group-by", "kernel", "--json").json
    lines = sorted(
        {entry.source.rpartition(":")[2] for entry in Store(empty).ls("make_scale") if entry.function}
    )
    names = {"kernel", "make_shift._func", *(f"_func:{line}" for line in lines)}
    assert {group["kernel"] for group in listing} == names and len(lines) == 2
    for group in listing:
        assert len(Store(empty).ls(Selector([group["kernel"]], kind=["*-autotune"]))) == group["entries"]
    assert "make_shift._func(addend=1.0, n=4096)" in cachectl("report", "--root", cold[0]).out


def test_invalidate_of_one_factory_leaves_the_others(cold, empty):
    before = Store(clone(cold[0], empty)).ls()
    removed = Store(empty).invalidate("make_scale").remove
    assert sorted(entry.kind for entry in removed) == ["tilelang-autotune"] * 2 + ["tilelang-kernel"] * 2
    assert len(Store(empty).ls()) == len(before) - 4
