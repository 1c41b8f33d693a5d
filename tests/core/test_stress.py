"""Eight processes change one root while the real frameworks use it without hooks."""

import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest

from cachectl import NoMatch, Selector, Store
from tests import workloads
from tests.support import REPOSITORY, cachectl, digests

pytestmark = pytest.mark.frameworks

NAMES = ["main", "increment", "scale", "fill", "gems_copy", "gems_square"]
# What a job says when an entry goes between its lookup and its read. `docs/safety.md` lists these windows.
OPEN_WINDOWS = ("FileNotFoundError", "KeyError", "ValueError")


def meddle(root, bundle, seed, seconds):
    store, chance, deadline = Store(root), random.Random(seed), time.monotonic() + float(seconds)
    actions = [
        lambda: store.import_(bundle, on_conflict=chance.choice(["keep", "replace"])),
        lambda: store.import_(bundle),
        lambda: store.invalidate(chance.choice(NAMES)),
        lambda: store.prune(Selector(chance.choice(NAMES)), leftovers=True),
        lambda: store.prune(history="2s"),
        lambda: store.snapshot(f"s{chance.getrandbits(64)}" if chance.random() < 0.3 else None),
    ]
    while time.monotonic() < deadline:
        with suppress(NoMatch):
            assert not getattr(chance.choice(actions)(), "failed", None)
            print("done")
        time.sleep(chance.random())


def test_jobs_and_eight_cachectls_leave_a_sound_cache(tmp_path, request):
    root, bundle, seconds = (
        tmp_path / "root",
        tmp_path / "b.parquet",
        request.config.getoption("--stress-seconds"),
    )
    barrier, stop = tmp_path / "barrier", tmp_path / "stop"
    workloads.run(root, *workloads.FRAMEWORKS)
    Store(root).export(bundle)
    barrier.mkdir()
    jobs = [
        workloads.start(root, name, until=stop, swallow=True, barrier=barrier)
        for name in workloads.FRAMEWORKS
    ]
    try:
        while len(list(barrier.iterdir())) < len(jobs) and all(job.poll() is None for job in jobs):
            time.sleep(0.1)
        (barrier / "go").touch()
        command = [sys.executable, "-m", __name__, root, bundle]
        meddlers = [
            subprocess.Popen([*command, str(seed), str(seconds)], cwd=REPOSITORY, stdout=subprocess.PIPE)
            for seed in range(8)
        ]
        operations = sum(meddler.communicate()[0].count(b"done") for meddler in meddlers)
    finally:
        stop.touch()
    results = dict(zip(workloads.FRAMEWORKS, map(workloads.finish, jobs), strict=True))
    failures = sum((Counter(result.failures) for result in results.values()), Counter())
    print(
        f"{operations} operations; rounds {[result.rounds for result in results.values()]}; failures {failures}"
    )

    assert [meddler.returncode for meddler in meddlers] == [0] * 8 and operations > 8
    assert all(result.rounds > 1 for result in results.values()) and any(r.compiled for r in results.values())
    assert all(failure.split(": ")[1] in OPEN_WINDOWS for failure in failures), failures
    cachectl("verify", "--root", root)
    for record in Store(root).log():
        assert not record.name or len(digests(root, record.name)) == record.entries


if __name__ == "__main__":
    meddle(*sys.argv[1:])
