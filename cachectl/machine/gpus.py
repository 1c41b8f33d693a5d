"""The GPUs that a cache is meant for: those of this machine, or those that the user describes."""

from __future__ import annotations

import os
import re
import subprocess
from typing import NamedTuple

from cachectl.errors import UsageError
from cachectl.machine import nvidia_smi
from cachectl.select import plain_arch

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
    cards = nvidia_smi.cards(_QUERY[0]) if any(row[3] == "Enabled" for row in rows) else None
    partitions = {card.uuid: card.partitions for card in cards or ()}
    everything, visible = [], []
    for number, uuid, capability, mig, name in rows:
        arch = f"sm_{capability.replace('.', '')}" if re.fullmatch(r"\d+\.\d", capability) else None
        is_named = any(
            uuid.startswith(d) if d.startswith("GPU-") else same_numbers and number == d for d in named
        )
        # A program sees a partition under a longer name, such as "NVIDIA H200 MIG 1g.18gb".
        devices = {each.uuid: f"{name.strip()} MIG {each.profile}" for each in partitions.get(uuid, ())}
        any_size = f"{name.removeprefix('NVIDIA ')} MIG"
        for device, model in (devices or {uuid: any_size if mig == "Enabled" else name.strip()}).items():
            everything.append(Gpu(model, arch))
            if is_named or any(d.startswith("MIG-") and device.startswith(d) for d in named):
                visible.append(Gpu(model, arch))
    return list(dict.fromkeys(visible or everything))


def is_model(name: str, wanted: str) -> bool:
    """A full name must match in full. Without the vendor, "H100" stands for every whole H100."""
    words, wanted_words = _words(name), _words(wanted)
    if wanted_words[:1] in (["nvidia"], ["amd"], ["tesla"]):
        return words == wanted_words
    partition = words[words.index("mig") :] if "mig" in words else []
    return set(wanted_words) <= set(words) and not (partition and set(partition).isdisjoint(wanted_words))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def parse_arch(text: str) -> str:
    arch = plain_arch(text.strip())
    if not re.fullmatch(r"[a-z]+_\d+|gfx[0-9a-f]+|Ascend\d[\w-]*", arch):
        raise UsageError(
            f"{text!r} is no GPU architecture; write it like sm_90, gfx942, maca_80 or Ascend910B3"
        )
    return arch
