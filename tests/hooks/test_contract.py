"""What the hooks promise for every framework. Policy beyond this is tested once, with Triton.

A new adapter needs `tests/workloads/kernels_FAMILY.py`, its kernels in `program.py`, and a row in `WORKLOADS`.
"""

import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from cachectl import Selector, Store
from cachectl.formats import MANAGED
from tests import workloads
from tests.hooks.support import edited_workloads, reasons, report, said, wait_until
from tests.support import COMMAND, digests

pytestmark = pytest.mark.frameworks

RUN, STRICT = [*COMMAND, "run", "--"], [*COMMAND, "run", "--strict", "--"]


class Workload(NamedTuple):
    kernel: str  # one of the family's steps
    kind: str  # of the entry that its call looks up first
    label: str  # of that entry
    new_shape: str | None  # the detail of its miss at size 8192
    edit: tuple[str, str]  # of its source
    compiled: dict  # by a cold run of all the family's steps, as the framework counts
    timed: dict
    needed: dict  # by kind, the entries that a warm start needs: no losing candidate is among them


WORKLOADS = {
    "triton": Workload(
        "scale",
        "triton-autotune",
        "scale(4096, 2 x float32)",
        "n was 4096 and is 8192",
        edit=("* 3.0", "* 4.0"),
        compiled={"scale": 3, "fill": 1},
        timed={"scale": 3},
        needed={"triton-autotune": 1, "triton-kernel": 2, "triton-module": 1},
    ),
    "tilelang": Workload(
        "double",
        "tilelang-autotune",
        "double(4096)",
        "n was 4096 and is 8192",
        edit=("block, 2.0, 0.0", "block, 2.0, 1e-60"),
        compiled={"double": 3, "increment": 1},
        timed={"double": 3},
        needed={"tilelang-autotune": 1, "tilelang-kernel": 1},  # a tuning holds its winner's binary
    ),
    "flaggems": Workload(
        "gems_copy",
        "flaggems-config",
        "gems_copy(4096, 2 x float32)",
        "n was 4096 and is 8192",
        edit=("at, tl.load(", "at, 1.0 * tl.load("),
        compiled={"gems_copy": 3, "gems_square": 3},
        timed={"gems_copy": 3, "gems_square": 3},
        needed={"flaggems-config": 2, "flaggems-timings": 2, "triton-kernel": 2, "triton-module": 1},
    ),
    "inductor": Workload(
        "rectify",
        "inductor-graph",
        "rectify(inference, float32[64, 4096])",
        None,
        edit=("x * 2", "x * 3"),
        compiled={"rectify": 3},
        timed={"rectify": 2},
        needed={"inductor-function": 1, "inductor-graph": 1, "inductor-code": 2, "inductor-autotune": 1}
        | {"triton-kernel": 2},  # the graph loads both candidates
    ),
}


class ColdRun(NamedTuple):
    result: workloads.Result
    path: Path  # where its root was; nothing is left there for another root to lean on
    root: Path  # where that is kept
    remote: Path


@pytest.fixture(scope="module", params=[family for family, spec in MANAGED.items() if spec.patches])
def family(request):
    assert request.param in WORKLOADS, f"{request.param} has hooks, so it needs a workload"
    return request.param


@pytest.fixture
def workload(family):
    return WORKLOADS[family]


@pytest.fixture(scope="module")
def cold(family, tmp_path_factory):
    here = tmp_path_factory.mktemp(family)
    env = {"CACHECTL_RUN": "cold", "CACHECTL_REMOTE": here / "remote", "CACHECTL_PUSH": 1}
    result = workloads.run(here / "first", family, prefix=RUN, env=env)
    return ColdRun(result, here / "first", (here / "first").rename(here / "kept"), here / "remote")


@pytest.fixture
def root(cold):
    """A copy at the cold run's path, which some frameworks write into their entries."""
    yield shutil.copytree(cold.root, cold.path)
    shutil.rmtree(cold.path, ignore_errors=True)


def ids(entries):
    return {entry.id for entry in entries}


def needed_by(root, run="last"):
    return Store(root).ls(Selector(used_by=run))


def own_miss(root, workload):
    (miss,) = (
        m for m in report(root)["misses"] if (m["kind"], m["name"]) == (workload.kind, workload.kernel)
    )
    return miss


def own_reasons(root, workload):
    """Of all the kernel's misses, its candidates' too."""
    return {miss["reason"] for miss in report(root)["misses"] if miss["name"] == workload.kernel}


def assert_warm(root, result, cold):
    seen = report(root)
    assert result.idle and result.winners == cold.result.winners and not said(result)
    assert seen["hits"] and not (seen["misses"] or seen["unwatched"] or seen["warnings"])


def test_a_cold_run_is_reported_as_the_framework_counts_it(cold, root, workload):
    seen, result = report(root), cold.result
    assert (result.compiled, result.timed) == (workload.compiled, workload.timed)
    assert seen["compiles"] == sum(result.compiled.values()) + result.modules
    assert (seen["tunes"], seen["hits"]) == (len(result.timed), 0)
    assert {miss["reason"] for miss in seen["misses"]} == {"first time"}
    assert (seen["unwatched"], seen["warnings"], said(result)) == ([], [], [])
    assert not Store(root).verify().problems


def test_the_next_run_passes_strict(family, cold, root):
    assert_warm(root, workloads.run(root, family, prefix=STRICT), cold)
    assert ids(needed_by(root)) == ids(needed_by(root, "cold"))


def test_the_cache_is_warm_without_the_hooks_too(family, cold, root):
    result = workloads.run(root, family)
    assert result.idle and result.winners == cold.result.winners


def test_an_entry_is_named_after_its_function(family, cold, root, workload):
    for state in (root, cold.remote):
        (entry,) = Store().ls(Selector([workload.kernel], kind=[workload.kind]), state=state)
        file, _, line = entry.source.rpartition(":")
        assert (entry.label, Path(file).name) == (workload.label, f"kernels_{family}.py")
        definition = "".join(Path(file).read_text().splitlines(keepends=True)[int(line) - 1 :])
        assert definition.partition("def ")[2].startswith(f"{workload.kernel}(")


def test_invalidate_has_that_kernel_alone_built_again(family, root, workload):
    Store(root).invalidate(workload.kernel)
    assert workloads.run(root, family, mode="track").compiled.keys() == {workload.kernel}
    assert set().union(*reasons(root).values()) == {own_miss(root, workload)["reason"]} == {"invalidated"}


def test_a_miss_after_an_edit_says_so(family, root, workload, tmp_path):
    edited = edited_workloads(tmp_path, f"kernels_{family}.py", *workload.edit)
    assert not workloads.run(root, workload.kernel, mode="track", directory=edited).idle
    assert own_reasons(root, workload) == {"source changed"}


def test_strict_refuses_a_new_shape_and_fails_though_the_job_goes_on(root, workload):
    step = f"{workload.kernel}:8192"
    result = workloads.run(root, step, workload.kernel, prefix=STRICT, swallow=True, check=False)
    assert result.returncode == 3 and result.idle and list(result.errors) == [step]
    assert f"strict mode: {workload.label.replace('4096', '8192')} would be" in result.errors[step]
    miss = own_miss(root, workload)
    assert (miss["reason"], miss["detail"], miss["refused"]) == ("new shape", workload.new_shape, True)


def test_damaged_entries_are_built_again(family, cold, root, workload):
    entries = [e for e in needed_by(root) if e.family == family]
    for path in {Path(entry.path) for entry in entries}:
        file = max(path.iterdir(), key=os.path.getsize) if path.is_dir() else path
        os.truncate(file, file.stat().st_size // 2)
    result = workloads.run(root, family, mode="track")
    assert result.timed == workload.timed and result.winners == cold.result.winners
    assert result.compiled.get(workload.kernel, 0) < workload.compiled[workload.kernel]  # losers are whole
    assert own_reasons(root, workload) == {"damaged"}
    assert not Store(root).verify().problems and ids(entries) <= ids(Store(root).ls())


def test_processes_that_miss_together_build_once_and_agree(family, empty, workload, tmp_path):
    (barrier := tmp_path / "barrier").mkdir()
    options = {"mode": "track", "env": {"CACHECTL_RUN": "ranks"}, "barrier": barrier}
    ranks = [workloads.start(empty, family, fastest=block, **options) for block in (64, 256)]
    wait_until(lambda: len(list(barrier.iterdir())) == 2, *ranks)
    (barrier / "go").touch()
    first, second = map(workloads.finish, ranks)
    assert Counter(first.compiled) + Counter(second.compiled) == workload.compiled
    assert Counter(first.timed) + Counter(second.timed) == workload.timed
    assert first.winners == second.winners and report(empty)["processes"] == 2


def test_a_push_lets_an_empty_root_fetch_all_that_it_needs(family, cold, empty):
    assert ids(Store().ls(state=cold.remote)) == ids(Store(cold.root).ls())
    env = {"CACHECTL_REMOTE": cold.remote, "CACHECTL_STRICT": 1}
    assert_warm(empty, workloads.run(empty, family, mode="track", env=env), cold)
    assert report(empty)["fetched"] == report(empty)["hits"]
    assert ids(Store(empty).ls()) <= ids(needed_by(cold.root))


def test_used_by_selects_what_a_new_machine_needs_and_no_more(family, cold, root, workload, tmp_path):
    assert not workloads.run(root, f"{workload.kernel}:8192", mode="track").idle
    assert own_reasons(root, workload) == {"new shape"}
    assert Counter(entry.kind for entry in needed_by(root, "cold")) == workload.needed
    bundle, new = tmp_path / "used.parquet", tmp_path / "new"
    Store(root).export(bundle, Selector(used_by="cold"))
    shutil.rmtree(root)
    Store(new).seed(bundle)
    assert_warm(new, workloads.run(new, family, mode="track", env={"CACHECTL_STRICT": 1}), cold)
    assert ids(needed_by(new)) == digests(new, bundle).keys()
