"""Telling two builds of a compiler apart when they have the same version string."""

from __future__ import annotations

import glob
import hashlib
import os
from contextlib import suppress
from importlib.util import find_spec

from cachectl.entry import text_digest
from cachectl.filesystem import read_file, replace_file
from cachectl.locations import index_directory

# Relative to the package. A source checkout of tilelang keeps its library beside it.
_LIBRARIES = {
    "tilelang": ("lib/libtilelang.so", "../build/lib/libtilelang.so", "../build/libtilelang.so"),
    "triton": ("_C/libtriton*.so",),
}
_DIGITS = 16


def installed_build(compiler: str) -> str | None:
    """A hash of the compiler's native library, found without importing it. A reinstall keeps it."""
    try:
        spec = find_spec(compiler)
        for package in (spec and spec.submodule_search_locations) or ():
            for pattern in _LIBRARIES[compiler]:
                for path in sorted(glob.glob(os.path.join(glob.escape(package), pattern))):
                    return _remembered_hash(path)
    except (OSError, ImportError, ValueError):
        pass
    return None


def _remembered_hash(path: str) -> str:
    """The library can weigh hundreds of megabytes, so it is read once for as long as it looks the same."""
    status = os.stat(path)
    look = f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = os.path.join(index_directory(), f"build-{text_digest(look)[:_DIGITS]}")
    with suppress(OSError, ValueError):
        if len(known := read_file(note).decode()) == _DIGITS:
            return known
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    build = digest.hexdigest()[:_DIGITS]
    with suppress(OSError):
        os.makedirs(os.path.dirname(note), exist_ok=True)
        replace_file(note, build.encode())
    return build
