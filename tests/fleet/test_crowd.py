"""Writers and readers go on while a remote is pruned and compacted, and some of each are killed."""

import subprocess
import sys

import pytest

from cachectl import Store
from tests.fleet.crowd import LASTING
from tests.fleet.roots import numbered
from tests.hooks.support import wait_until
from tests.support import REPOSITORY, cachectl

pytestmark = pytest.mark.slow


def test_nobody_fails_and_nothing_is_lost(remote, tmp_path, pytestconfig):
    store = Store(numbered(numbered(tmp_path / "first", "kept", LASTING), "bad", [1]))
    store.push(remote)
    store.invalidate_remote("bad", remote)
    roles = ["writer", "reader"] * 4 + ["pruner"] * 2
    logs, crowd = [tmp_path / f"{at}.log" for at in range(len(roles))], []
    for at, role in enumerate(roles):
        command = [
            sys.executable,
            "-m",
            "tests.fleet.crowd",
            role,
            remote,
            tmp_path / str(at),
            f"{at + 1}00000",
        ]
        with open(logs[at], "w") as log:
            crowd.append(subprocess.Popen(command, cwd=REPOSITORY, stdout=log))

    def wait_for_rounds(living, more):
        goals = {at: len(logs[at].read_text().split()) + more for at in living}
        wait_until(
            lambda: all(len(logs[at].read_text().split()) >= goal for at, goal in goals.items()),
            *(crowd[at] for at in living),
        )

    rounds = max(1, int(pytestconfig.getoption("--stress-seconds") / 7))
    try:
        wait_for_rounds(range(10), rounds)
        for at in (0, 1, 9):
            crowd[at].kill()
        wait_for_rounds(range(2, 9), rounds)
    finally:
        for process in crowd:
            process.kill()
            process.wait()

    assert cachectl("verify", "--in", remote).err == ""
    pushed = {
        int(n)
        for role, log in zip(roles, logs, strict=True)
        if role == "writer"
        for n in log.read_text().split()
    }
    store.prune_remote("scrap", remote, grace=0)
    assert cachectl("verify", "--in", remote).err == ""
    left = store.ls(state=remote)
    assert {entry.name for entry in left} == {"kept"}
    assert {entry.config["BLOCK"] for entry in left} >= pushed.union(LASTING)
