import json
import os
import subprocess
import sys
import textwrap

from tests.support import COMMAND, Outcome

_SETTINGS = ("PYTEST_", "CACHECTL_", "TILELANG_", "TRITON_", "FLAGGEMS_", "TILEOPS_", "XDG_")


def write(directory, files):
    for name, text in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return directory


def environment(**variables):
    """Without a GPU, unless the test names some, and without the user's or an outer pytest's settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    return inherited | {"CUDA_VISIBLE_DEVICES": ""} | {name: str(value) for name, value in variables.items()}


def run(command, cwd, code, variables):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == code, done.stdout + done.stderr
    return Outcome(done.returncode, done.stdout, done.stderr)


def pytest_in(cwd, *arguments, code=0, **variables):
    return run([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments], cwd, code, variables)


def cachectl_in(cwd, *arguments, code=0, **variables):
    return run([*COMMAND, *arguments], cwd, code, variables)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
