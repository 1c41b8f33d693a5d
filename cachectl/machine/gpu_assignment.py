"""The GPUs that this process may use, found without starting CUDA."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cachectl.machine import nvidia_smi


def listed_gpus() -> list[str] | None:
    """Values for CUDA_VISIBLE_DEVICES, one per GPU or partition. None if neither it nor nvidia-smi can tell."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = []
        for gpu in map(str.strip, visible.split(",")):
            if not gpu or gpu.startswith("-"):  # CUDA ignores all that follows an invalid index
                break
            gpus.append(gpu)
        return gpus
    cards = nvidia_smi.cards()
    if cards is None:
        return None
    if not any(card.partitions for card in cards):
        return [card.number for card in cards]
    # Beside partitions, CUDA's numbers are not those of nvidia-smi.
    return [uuid for card in cards for uuid in [each.uuid for each in card.partitions] or [card.uuid]]


def gpu_of_each_worker(gpus: Sequence[str], workers: int) -> list[str]:
    """Every GPU or partition gets a worker, the largest first, and further workers go by size."""
    cards = nvidia_smi.cards() if any(gpu.startswith("MIG-") for gpu in gpus) else None
    slices = {partition.uuid: partition.slices for card in cards or () for partition in card.partitions}
    sizes = [slices.get(gpu, nvidia_smi.WHOLE_CARD_SLICES) for gpu in gpus]
    turns = ((turn / size, -size, at) for at, size in enumerate(sizes) for turn in range(workers))
    return [gpus[at] for *_, at in sorted(turns)[:workers]]
