"""The GPUs that a cache is meant for: those of this machine, or those that the user describes."""

from __future__ import annotations

import os
import re
import subprocess
from typing import NamedTuple

from cachectl.errors import UsageError

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,compute_cap,mig.mode.current,name", "--format=csv,noheader"]


class Gpu(NamedTuple):
    name: str
    arch: str | None


def detect() -> list[Gpu]:
    """The visible GPUs. Empty means unknown: the cache may be meant for another machine."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in listing.splitlines() if len(row := line.split(", ", 4)) == 5]
    named = [device.strip() for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    # CUDA numbers the fastest GPU first and nvidia-smi goes by bus, unless CUDA is told otherwise.
    same_numbers = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    visible = [
        row
        for row in rows
        if any(row[1].startswith(d) if d.startswith("GPU-") else same_numbers and row[0] == d for d in named)
    ]
    return list(dict.fromkeys(_gpu(*row[2:]) for row in visible or rows))


def _gpu(capability: str, mig: str, name: str) -> Gpu:
    arch = f"sm_{capability.replace('.', '')}" if re.fullmatch(r"\d+\.\d", capability) else None
    # A program sees a partition under a longer name, such as "NVIDIA H200 MIG 1g.18gb".
    return Gpu(f"{name.removeprefix('NVIDIA ')} MIG" if mig == "Enabled" else name.strip(), arch)


def is_model(name: str, wanted: str) -> bool:
    """A full name must match in full. Without the vendor, "H100" stands for every H100."""
    words, wanted_words = _words(name), _words(wanted)
    if wanted_words[:1] in (["nvidia"], ["amd"], ["tesla"]):
        return words == wanted_words
    return set(wanted_words) <= set(words)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def plain_arch(arch: str) -> str:
    """sm_90, sm90, 90, 9.0 and sm_90a all name the same GPUs."""
    nvidia = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)[a-z]?", arch.lower())
    return f"sm_{nvidia[1]}{nvidia[2]}" if nvidia else arch.lower().partition(":")[0]


def parse_arch(text: str) -> str:
    arch = plain_arch(text.strip())
    if not re.fullmatch(r"sm_\d+|gfx[0-9a-f]+", arch):
        raise UsageError(f"{text!r} is no GPU architecture; write it like sm_90 or gfx942")
    return arch
