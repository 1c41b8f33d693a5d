"""Which compilers are installed beside cachectl, found without importing them."""

from __future__ import annotations

import re

_DISTRIBUTIONS = {
    "tilelang": ("tilelang",),
    "triton": ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm", "triton-nightly"),
}


def installed_versions() -> dict[str, str]:
    from importlib import metadata

    versions = {}
    for compiler, distributions in _DISTRIBUTIONS.items():
        for distribution in distributions:
            try:
                versions[compiler] = metadata.version(distribution)
                break
            except metadata.PackageNotFoundError:
                continue
    return versions


def is_other_version(producer: str | None, installed: dict[str, str]) -> bool:
    """True only where it is known: that compiler is installed, in a version that did not make the entry."""
    compiler, _, version = (producer or "").partition(" ")
    if compiler not in installed or not version:
        return False
    # FlagGems names only `3.6`, Triton leaves out its local part, and tilelang writes `+` and `.` in it as `_`.
    made, have = (re.split(r"[.+_-]", text) for text in (version, installed[compiler]))
    shared = min(len(made), len(have))
    return made[:shared] != have[:shared]
