"""The GPUs that this process may use, found without starting CUDA."""

from __future__ import annotations

import os
import re
import subprocess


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
