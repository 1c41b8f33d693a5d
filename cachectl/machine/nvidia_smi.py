"""What `nvidia-smi` says about the cards, their MIG partitions, their load and their processes."""

from __future__ import annotations

import re
import subprocess
from typing import NamedTuple

WHOLE_CARD_SLICES = 7  # the most that MIG divides a card into

PROGRAM = "nvidia-smi"
_QUERY = "--query-gpu=index,uuid,compute_cap,mig.mode.current,name"
_CSV = "--format=csv,noheader"
_CARD = re.compile(r"GPU (\d+): (.*?) *\(UUID: ([^)]+)\)")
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
    name: str
    arch: str | None = None
    has_mig: bool = False
    partitions: tuple[Partition, ...] = ()


class Load(NamedTuple):
    """None where the driver does not say, as for a card with MIG partitions."""

    percent: int | None = None  # of the last fraction of a second in which a kernel ran
    used_bytes: int | None = None


def cards() -> list[Card] | None:
    """None if nvidia-smi cannot tell."""
    queried = [_card(*row) for line in _lines(_QUERY, _CSV) or () if len(row := line.split(", ", 4)) == 5]
    if queried and not any(card.has_mig for card in queried):
        return queried
    # Only `-L` shows partitions, and it also works with drivers that are too old for the query.
    listed = _listed_cards()
    partitions = {card.uuid: card.partitions for card in listed or ()}
    return [card._replace(partitions=partitions.get(card.uuid, ())) for card in queried] or listed


def loads() -> dict[str, Load]:
    """By the card's UUID. Empty if nvidia-smi cannot tell."""
    lines = _lines("--query-gpu=uuid,utilization.gpu,memory.used", _CSV) or ()
    rows = [row for line in lines if len(row := line.split(", ")) == 3]
    return {uuid: Load(_number(percent), _bytes(memory)) for uuid, percent, memory in rows}


def load_of(uuid: str) -> Load:
    """torch gives the UUID without nvidia-smi's prefix."""
    return next((load for card, load in loads().items() if uuid in card), Load())


def memory_of_processes(uuid: str) -> list[int]:
    """The bytes of each process that is listed as computing on this GPU, or 0 where they are not given."""
    lines = _lines("--query-compute-apps=gpu_uuid,pid,used_memory", _CSV) or ()
    return [_bytes("".join(line.split(", ")[2:])) or 0 for line in lines if uuid in line]


def _number(text: str) -> int | None:
    """A value without its unit. None for `[N/A]` and the like."""
    digits = text.strip().partition(" ")[0]
    return int(digits) if digits.isdecimal() else None


def _bytes(mebibytes: str) -> int | None:
    return None if (number := _number(mebibytes)) is None else number << 20


def _card(number: str, uuid: str, capability: str, mig: str, name: str) -> Card:
    arch = f"sm_{capability.replace('.', '')}" if re.fullmatch(r"\d+\.\d", capability) else None
    return Card(number, uuid, name.strip(), arch, mig == "Enabled")


def _listed_cards() -> list[Card] | None:
    if (lines := _lines("-L")) is None:
        return None
    found: list[Card] = []
    for line in lines:
        if card := _CARD.match(line):
            found.append(Card(card[1], card[3], card[2]))
        elif found and (partition := _PARTITION.match(line)):
            partitions = (*found[-1].partitions, Partition(partition[1], partition[2]))
            found[-1] = found[-1]._replace(has_mig=True, partitions=partitions)
    return found


def _lines(*arguments: str) -> list[str] | None:
    try:
        done = subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.splitlines()
