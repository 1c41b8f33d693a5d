"""Small kernels that make the real frameworks compile, cache and tune in a child process.

    cold = workloads.run(tmp_path / "root", "triton")
    assert cold.compiled == {"scale": 3, "fill": 1} and cold.timed == {"scale": 3}
    assert workloads.run(tmp_path / "root", "triton").idle

A step is a framework's name (its kernels marked *), or `KERNEL`, or `KERNEL:SIZE` (4096 by default):

    tilelang  *double       tuned; called `main` on disk
              *increment    sm_90 even without a GPU, so it also fills `cuda-binaries` (needs nvcc)
               offset       tuned with `supply_prog`, which tilelang 0.1.13+ stores only under the hooks
               unchecked    tuned with `skip_check=True`
    triton    *scale        tuned
              *fill         not tuned
               clear        tuned; its configs have a `pre_hook`, so only the hooks store the result
               single       one config
    flaggems  *gems_copy    @libtuner
              *gems_square  @libtuner over heuristics
    inductor  *rectify      under torch.compile; not in one process with the others, whose stub GPU it replaces
    library   *factories, *rebuilt, *fastest_list, *supplied, *products: see `kernels_library.py`

But for Inductor's, a tuned kernel has the candidates 64, 128 and 256 (`block` or `BLOCK`). `program.py`
lists the options, such as `fastest=256`, `loop=20` and `gpu=True`. Without `gpu=True` only loading, launching
and timing are fake. The counts come from the frameworks, not from cachectl's hooks. Triton's steps need no
torch there, which makes them by far the quickest. The others are forked from a process that has imported torch
(`forking.py` says how that differs), unless `new_interpreter=True` or a `prefix` is given.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from cachectl import formats
from tests.workloads import forking

DIRECTORY = Path(__file__).parent
FRAMEWORKS = ("tilelang", "triton", "flaggems")  # these can share a process
_TRITONS_STEPS = ("triton", "scale", "fill", "clear", "single")


def variable_prefixes(specs):
    """How cachectl's variables and these frameworks' start: `TRITON_` for `TRITON_CACHE_DIR`, and so on."""
    names = (name for spec in specs.values() for name in spec.variables)
    return ("CACHECTL_", "TILEOPS_", *{re.sub(r"(CACHE_DIR|[A-Z]+)$", "", name) or name for name in names})


_OURS = variable_prefixes(formats.MANAGED)


class Result(NamedTuple):
    compiled: dict  # kernel: real compiles; a kernel with none is absent, here and below
    timed: dict  # kernel: timings taken; a plain sweep takes one for each candidate
    winners: dict  # step, as it was spelt: the block size it ran with; for `library`, all that the step saw
    errors: dict  # step: the exception that `swallow=True` caught
    failures: dict  # "step: Exception: its message up to the first path": how often it was caught
    modules: int  # Triton launchers built
    rounds: int
    returncode: int
    stdout: str
    stderr: str

    @property
    def idle(self):
        """Nothing was compiled and nothing was tuned."""
        return not (self.compiled or self.timed or self.modules)


def command(*steps, directory=DIRECTORY, **options):
    """The command line. `directory` may be an edited copy of this one."""
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not None and value is not False
    ]
    return [sys.executable, str(Path(directory) / "program.py"), *(steps or FRAMEWORKS), *flags]


def environment(root, mode=None, env=None):
    """Point the frameworks at `root`, with hooks if `mode` is given. In `env`, None unsets a variable."""
    root = Path(root).absolute()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OURS)}
    variables |= {
        **formats.variables_in_root(str(root)),
        "TRITON_CACHE_AUTOTUNING": "1",
        "CACHECTL_ROOT": root,
        "CACHECTL_MODE": mode,
        # Shared, so that cachectl hashes each compiler's library once.
        "XDG_CACHE_HOME": os.environ.get("WORKLOAD_SHORTCUTS") or root.parent / "xdg-cache",
        "TMPDIR": scratch(root),
        **(env or {}),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def scratch(root):
    """The working directory, beside the root: tilelang's tuner writes a log there."""
    directory = Path(root).absolute().parent / "workload-scratch"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def start(root, *steps, mode=None, env=None, prefix=(), new_interpreter=False, **options):
    """Start the steps (those of `FRAMEWORKS` if none). `prefix` is a command to run them under."""
    needs_torch = not steps or any(step.partition(":")[0] not in _TRITONS_STEPS for step in steps)
    return forking.start(
        [*prefix, *command(*steps, **options)],
        environment(root, mode, env),
        scratch(root),
        may_fork=needs_torch and not new_interpreter and not options.get("gpu"),
    )


def finish(process, check=True, timeout=600):
    return finish_all(process, check, timeout)[-1]


def finish_all(process, check=True, timeout=600):
    """A result for each process that the command started, as with `fork=8`."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    lines = [line.removeprefix("WORKLOAD ") for line in stdout.splitlines() if line.startswith("WORKLOAD ")]
    assert lines and not (check and process.returncode), f"exit {process.returncode}\n{stdout}\n{stderr}"
    output = {"returncode": process.returncode, "stdout": stdout, "stderr": stderr}
    return [Result(**json.loads(line), **output) for line in lines]


def run(root, *steps, check=True, **options):
    """`start`, then `finish`."""
    return finish(start(root, *steps, **options), check)
