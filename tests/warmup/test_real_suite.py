"""Real tilelang and Triton benchmarks on the stub GPU, warmed up in two shards of two workers."""

import shutil
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from cachectl import Store
from tests import workloads
from tests.warmup.helpers import cachectl_in, lines_of

pytestmark = pytest.mark.frameworks

SUITE = Path(__file__).with_name("suite")


def on_suite(directory, *arguments, code=0, **variables):
    """What the command printed, and what the frameworks themselves counted."""
    if not (directory / "suite").exists():
        shutil.copytree(SUITE, directory / "suite")
        (directory / "suite/fixtures.py").rename(directory / "suite/conftest.py")
    (directory / "seen.jsonl").unlink(missing_ok=True)
    outcome = cachectl_in(
        directory, *arguments, code=code, HOME=directory, WORKLOADS=workloads.DIRECTORY, **variables
    )
    return outcome, lines_of(directory / "seen.jsonl")


def total(seen, field, mode=None):
    sums = Counter()
    for line in seen:
        sums[line["step"].partition(":")[0]] += line[field] if mode in (None, line["mode"]) else 0
    return +sums


def winners(root):
    return sorted(entry.config["BLOCK"] for entry in Store(root).ls() if entry.kind == "triton-autotune")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    directory, done = tmp_path_factory.mktemp("shards"), []
    for number, form in enumerate([["--json"], []]):
        arguments = ["--shard", number, "--total-shards", 2, "-n", 2, "-o", f"{number}.parquet", *form]
        outcome, seen = on_suite(directory, "warmup", "suite", "--root", f"root{number}", *arguments)
        done.append(SimpleNamespace(directory=directory, outcome=outcome, seen=seen))
    return done


def test_workers_compile_and_tune_each_kernel_once(shards):
    first, second = shards
    assert total(first.seen, "compiled") == {"double": 3, "fill": 1, "scale": 3}
    assert total(first.seen, "timed", "warmup") == {"double": 3, "scale": 3}
    assert total(second.seen, "compiled") == {"scale": 3}
    report = first.outcome.json  # it counts Triton's launcher as a compile too
    assert [report[name] for name in ("compiles", "tunes", "validated", "corrected")] == [8, 2, 2, 2]
    assert [(phase["compiles"], phase["validated"]) for phase in report["phases"]] == [(8, 0), (0, 2)]
    assert [phase["tests"]["failed"] for phase in report["phases"]] == [0, 0]


def test_validation_corrects_the_contended_winners_from_cached_binaries(shards):
    for shard in shards:
        assert not total(shard.seen, "compiled", "validate")
        winners = {(line["mode"], line["winner"]) for line in shard.seen if line["winner"]}
        assert winners == {("warmup", 64), ("validate", 256)}
    summary = shards[1].outcome.out
    assert "Compiled 4, tuned 2, validated 2, corrected 2 winners." in summary
    assert summary.count("was BLOCK=64 ") == summary.count("now BLOCK=256 ") == 2


def test_the_merged_bundles_seed_a_root_that_passes_strict(shards):
    directory = shards[0].directory
    cachectl_in(directory, "seed", "0.parquet", "1.parquet", "--root", "fresh", HOME=directory)
    command = ["--", sys.executable, "-m", "pytest", *sorted(directory.glob("suite/bench_*.py"))]
    outcome, seen = on_suite(directory, "run", "--strict", "--root", "fresh", *command)
    assert "6 passed" in outcome.out
    assert not total(seen, "compiled") and not total(seen, "timed")
    assert {line["winner"] for line in seen} == {256, None}


def test_a_second_warm_up_does_nothing_unless_asked_to(shards):
    again = ["warmup", "suite/bench_b_triton.py", "--root", "root1", "-n", 1]
    _, seen = on_suite(shards[1].directory, *again)
    assert len(seen) == 4 and not total(seen, "compiled") and not total(seen, "timed")

    outcome, seen = on_suite(shards[1].directory, *again, "--revalidate")
    assert "Compiled 0, tuned 0, validated 2, corrected 0 winners." in outcome.out
    assert total(seen, "timed", "validate")["scale"] >= 6


def test_an_interrupted_warm_up_resumes_where_it_stopped(tmp_path):
    arguments = ["warmup", "suite/bench_b_triton.py", "--root", "root", "-n", 1]
    on_suite(tmp_path, *arguments, code=137, KILLED_AT="validate scale:2048")
    assert winners(tmp_path / "root") == [64, 256]

    outcome, seen = on_suite(tmp_path, *arguments)
    assert "Compiled 0, tuned 0, validated 1, corrected 1 winner." in outcome.out
    assert winners(tmp_path / "root") == [256, 256]
    assert [(line["mode"], line["step"]) for line in seen if line["timed"]] == [("validate", "scale:2048")]

    Store(tmp_path / "root").undo()
    assert winners(tmp_path / "root") == [64, 256]
