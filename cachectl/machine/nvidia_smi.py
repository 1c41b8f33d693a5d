"""NVIDIA's cards and their MIG partitions, as `nvidia-smi -L` lists them."""

from __future__ import annotations

import re
import subprocess
from typing import NamedTuple

WHOLE_CARD_SLICES = 7  # the most that MIG divides a card into

_CARD = re.compile(r"GPU (\d+): .*\(UUID: ([^)]+)\)")
# A suffix such as `+me` changes only a partition's media engines.
_PARTITION = re.compile(r"\s+MIG (\d+[cg]\.[\w.]+).*\(UUID: (MIG-[^)]+)\)")


class Partition(NamedTuple):
    profile: str  # such as 3g.40gb, or 1c.3g.40gb for a third of that
    uuid: str

    @property
    def slices(self) -> int:
        return int(self.profile.partition(".")[0][:-1])


class Card(NamedTuple):
    number: str
    uuid: str
    partitions: list[Partition]


def cards(program: str = "nvidia-smi") -> list[Card] | None:
    """None if it cannot tell."""
    try:
        listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    found: list[Card] = []
    for line in listing.stdout.splitlines():
        if card := _CARD.match(line):
            found.append(Card(card[1], card[2], []))
        elif found and (partition := _PARTITION.match(line)):
            found[-1].partitions.append(Partition(partition[1], partition[2]))
    return found
