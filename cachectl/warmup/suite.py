"""Which benchmark files a shard runs, and the pytest command that runs them."""

from __future__ import annotations

import fnmatch
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from cachectl.errors import CachectlError, NoMatch, UsageError

PATTERN = "bench_*.py"


def shard_files(paths: Sequence[str | os.PathLike[str]], shard: int, total_shards: int) -> list[str]:
    """One shard's files: of the sorted files, every `total_shards`th one, starting at index `shard`."""
    if not 0 <= shard < total_shards:
        raise UsageError(
            f"there is no shard {shard} of {total_shards}; --shard counts from 0 to --total-shards minus 1"
        )
    found = sorted({os.path.abspath(file) for path in paths for file in _files_at(os.fspath(path))})
    if not found:
        raise NoMatch(f"no {PATTERN} in {', '.join(map(str, paths))}; name other files one by one")
    return found[shard::total_shards]


def _files_at(path: str) -> Iterator[str]:
    if os.path.isfile(path.partition("::")[0]):
        yield path
    elif not os.path.isdir(path):
        raise NoMatch(f"{path} does not exist; to run a command, put it after `--` and give no path")
    for directory, below, names in os.walk(path):
        # Copies in a virtual environment or an editor's folder would differ between the shards' machines.
        below[:] = [name for name in below if not _is_hidden_or_venv(os.path.join(directory, name))]
        yield from (os.path.join(directory, name) for name in fnmatch.filter(names, PATTERN))


def _is_hidden_or_venv(directory: str) -> bool:
    return os.path.basename(directory).startswith(".") or os.path.exists(
        os.path.join(directory, "pyvenv.cfg")
    )


def pytest_command(files: Sequence[str], workers: int, extra: Sequence[str]) -> list[str]:
    has_xdist = find_spec("xdist") is not None and not any(word.endswith("no:xdist") for word in extra)
    if find_spec("pytest") is None:
        raise CachectlError("pytest is not installed here; run `pip install pytest pytest-xdist`")
    if workers > 1 and not has_xdist:
        raise CachectlError("pytest-xdist is missing or turned off; install it, or pass -n 1")
    return [
        *(sys.executable, "-m", "pytest", "-p", "cachectl.hooks.pytest_plugin"),
        *("-p", "cachectl.warmup.passes", *files),
        # A project's `-x` would leave the rest of its kernels cold.
        *("--continue-on-collection-errors", "--maxfail=0", "--tb=short", *extra),
        # This comes last, so that no other `-n` can override it and make validation parallel.
        *(("-n", str(workers if workers > 1 else 0)) if has_xdist else ()),
    ]
