"""The spellings of a GPU architecture."""

from __future__ import annotations

import re

from cachectl.errors import UsageError


def base_arch(arch: str | None) -> str | None:
    """`sm_90` for `sm_90a`: releases differ in the suffix they build for on one GPU."""
    return arch.rstrip("af") if arch and arch.startswith("sm_") else arch


def plain_arch(arch: str) -> str:
    """One spelling of an architecture: sm_90, sm90, 90, 9.0 and sm_90a all name the same GPUs."""
    arch = arch.lower().partition(":")[0]
    if numbered := re.fullmatch(r"(?:(sm|maca)[ _-]?)?(\d+)\.?(\d)[a-z]?", arch):
        return f"{numbered[1] or 'sm'}_{numbered[2]}{numbered[3]}"
    return f"Ascend{arch[6:].upper()}" if arch.startswith("ascend") else arch


def parse_arch(text: str) -> str:
    arch = plain_arch(text.strip())
    if not re.fullmatch(r"[a-z]+_\d+|gfx[0-9a-f]+|Ascend\d[\w-]*", arch):
        raise UsageError(
            f"{text!r} is no GPU architecture; write it like sm_90, gfx942, maca_80 or Ascend910B3"
        )
    return arch
