"""Running the workloads `compiled_model.py` and `tuned_model.py`."""

import json
import sys
from types import SimpleNamespace

from tests import workloads
from tests.support import COMMAND
from tests.workloads import forking

STRICT = [*COMMAND, "run", "--strict", "--"]


def run(root, *arguments, mode="track", env=None, prefix=(), workload="compiled_model.py"):
    """What each rank did, as the frameworks counted it."""
    done = forking.run(
        [*prefix, sys.executable, workloads.DIRECTORY / workload, *arguments],
        workloads.environment(root, mode, env),
        workloads.scratch(root),
        may_fork="--gpu" not in arguments,
    )
    lines = [line.removeprefix("MODEL ") for line in done.stdout.splitlines() if line.startswith("MODEL ")]
    assert lines, done.stderr
    return [
        SimpleNamespace(**json.loads(line), code=done.returncode, stdout=done.stdout, stderr=done.stderr)
        for line in lines
    ]


def is_idle(work):
    assert work.error is None, work.stderr
    return not (work.graphs or work.traced or work.compiled or work.timed or work.built)
