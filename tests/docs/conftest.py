import os
import shlex
import sys
from contextlib import closing

import pytest

from tests import workloads
from tests.fleet.servers import TOKEN, GitHub, Storage
from tests.support import COMMAND

GPU = "NVIDIA H200"
RANKS = 3

# Stands for whatever program a page runs: the real Triton, with the kernels `scale` and `fill`.
_PROGRAM = f"""\
import os, sys
arguments = {workloads.command("triton", gpu_name=GPU)!r}
if "--batch" in sys.argv:
    arguments.insert(2, "scale:" + sys.argv[-1])
os.execv(arguments[0], arguments + [word for word in sys.argv if word.startswith("--fastest")])
"""
_BENCHMARK = """\
import subprocess, sys

def test_kernels():
    subprocess.run([sys.executable, "train.py"], check=True)
"""
_PYTHON = shlex.quote(sys.executable)
_TOOLS = {
    "bin/cachectl": f'exec {shlex.join(COMMAND)} "$@"',
    "bin/python": f'exec {_PYTHON} "$@"',
    "bin/pytest": f'exec {_PYTHON} -m pytest "$@"',
    "bin/nvidia-smi": f"""case $1 in
        --query-gpu=name) echo {GPU};;
        --query-gpu=index,uuid,compute_cap*) echo "0, GPU-0, 9.0, Disabled, {GPU}";;
    esac""",
    "bin/srun": f"""shift
        for rank in $(seq {RANKS}); do "$@" & ranks="$ranks $!"; done
        for rank in $ranks; do wait $rank || exit; done""",
    "build-a/bin/python": f'exec {_PYTHON} "$@"',
    "build-b/bin/python": f'exec {_PYTHON} "$@" --fastest=256',
}


@pytest.fixture
def github(private_home, monkeypatch):
    """A server on loopback, and the only GitHub that a page's commands can reach."""
    for name in [name for name in os.environ if name.startswith("GH_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closing(Storage()) as storage, closing(GitHub(storage)) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.api)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        yield server


@pytest.fixture
def project(github, tmp_path, monkeypatch):
    """The reader's working directory, with the programs and tools that the pages take for granted."""
    project = tmp_path / "project"
    files = {name: f"#!/bin/sh\n{lines}\n" for name, lines in _TOOLS.items()}
    files |= dict.fromkeys(("train.py", "serve.py", "bench.py"), _PROGRAM)
    files["benchmarks/bench_kernels.py"] = _BENCHMARK
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
        (project / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.chdir(project)
    return project
