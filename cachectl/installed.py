"""Which compilers are installed beside cachectl, found without importing them."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from importlib.util import find_spec

from cachectl.filesystem import read_file

_DISTRIBUTIONS = {
    "tilelang": ("tilelang",),
    "triton": ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm", "triton-nightly"),
}
_TRITON_VERSION = re.compile(r"""^__version__ = ["'](\d[^"']*)["']$""", re.MULTILINE)


def installed_versions() -> dict[str, str]:
    """What each compiler calls itself in its cache, which need not be what pip recorded."""
    versions = {
        compiler: _own_version(compiler) or _recorded_version(compiler) for compiler in _DISTRIBUTIONS
    }
    return {compiler: version for compiler, version in versions.items() if version}


def _own_version(compiler: str) -> str | None:
    with suppress(OSError, ImportError, ValueError):
        spec = find_spec(compiler)
        if not (spec and spec.origin):
            return None
        if compiler == "triton":  # vendors' builds have other names, and may overwrite the original's files
            stated = _TRITON_VERSION.search(read_file(spec.origin).decode())
            return stated[1] if stated else None
        # In a checkout, tilelang adds a label that depends on the commit and on each job's variables.
        checkout = os.path.dirname(os.path.dirname(os.path.realpath(spec.origin)))
        return read_file(os.path.join(checkout, "VERSION")).decode().strip()
    return None


def _recorded_version(compiler: str) -> str | None:
    from importlib import metadata

    for distribution in _DISTRIBUTIONS[compiler]:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def is_other_version(producer: str | None, installed: dict[str, str]) -> bool:
    """True only where it is known: that compiler is installed, in a version that did not make the entry."""
    compiler, _, version = (producer or "").partition(" ")
    if compiler not in installed or not version:
        return False
    # FlagGems names only `3.6`, Triton leaves out its local part, and tilelang writes `+` and `.` in it as `_`.
    made, have = (re.split(r"[.+_-]", text) for text in (version, installed[compiler]))
    shared = min(len(made), len(have))
    return made[:shared] != have[:shared]
