"""Running the workload `compiled_model.py`."""

import json
import subprocess
import sys
from types import SimpleNamespace

from tests import workloads
from tests.support import COMMAND

STRICT = [*COMMAND, "run", "--strict", "--"]


def run(root, *arguments, mode="track", env=None, prefix=()):
    """What each rank did, as the frameworks counted it."""
    done = subprocess.run(
        [*prefix, sys.executable, workloads.DIRECTORY / "compiled_model.py", *arguments],
        env=workloads.environment(root, mode, env),
        cwd=workloads.scratch(root),
        capture_output=True,
        text=True,
        timeout=600,
    )
    lines = [line.removeprefix("MODEL ") for line in done.stdout.splitlines() if line.startswith("MODEL ")]
    assert lines, done.stderr
    return [SimpleNamespace(**json.loads(line), code=done.returncode, stderr=done.stderr) for line in lines]


def is_idle(work):
    assert work.error is None, work.stderr
    return not (work.graphs or work.traced or work.compiled or work.timed or work.built)
