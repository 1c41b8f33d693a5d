"""The cores and GPUs that this process may use, found without starting CUDA."""

from __future__ import annotations

import math
import os
import re
import subprocess
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of the host's cores, but may use only its quota."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # no such controller, or a quota of "max"
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def listed_gpus() -> list[str] | None:
    """Values for CUDA_VISIBLE_DEVICES, one per GPU. None if neither it nor nvidia-smi can tell."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for gpu in map(str.strip, visible.split(",")):
            if not gpu or gpu.startswith("-"):  # CUDA ignores all that follows an invalid index
                break
            gpus.append(gpu)
        return gpus
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    partitions = re.findall(r"\(UUID: (MIG-[^)]+)\)", listing.stdout)
    count = len(re.findall(r"^GPU \d+:", listing.stdout, re.MULTILINE))
    return partitions or [str(number) for number in range(count)]
