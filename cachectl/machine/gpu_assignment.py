"""The GPUs that this process may use, found without starting CUDA."""

from __future__ import annotations

import os
from collections.abc import Sequence

from cachectl.machine import nvidia_smi


def listed_gpus() -> list[str] | None:
    """Values for CUDA_VISIBLE_DEVICES, one per GPU or partition, from that variable or nvidia-smi.

    Returns None if the variable is unset and nvidia-smi fails.
    """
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
    # With MIG partitions, CUDA's device numbers differ from nvidia-smi's, so use UUIDs.
    return [uuid for card in cards for uuid in [each.uuid for each in card.partitions] or [card.uuid]]


def gpu_of_each_worker(gpus: Sequence[str], workers: int) -> list[str]:
    """Give each GPU or partition one worker, largest first, then share out the rest in proportion to size."""
    cards = nvidia_smi.cards() if any(gpu.startswith("MIG-") for gpu in gpus) else None
    slices = {partition.uuid: partition.slices for card in cards or () for partition in card.partitions}
    sizes = [slices.get(gpu, nvidia_smi.WHOLE_CARD_SLICES) for gpu in gpus]
    turns = ((turn / size, -size, at) for at, size in enumerate(sizes) for turn in range(workers))
    return [gpus[at] for *_, at in sorted(turns)[:workers]]
