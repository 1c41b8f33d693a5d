"""What an adapter tells about one tuning, so that all three tuners are treated alike."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachectl.entry import Files
from cachectl.formats.base import flat_config
from cachectl.hooks.work import Place, Work


class Winner(NamedTuple):
    record: dict[str, Any]  # as a file of recorded configs holds it
    latency_ms: float | None
    native: Any

    @property
    def config(self) -> dict[str, Any]:
        return flat_config(self.record)

    def to_json(self) -> dict[str, Any]:
        return {"config": self.config, "latency_ms": self.latency_ms}


class Tuning(ABC):
    """One kernel and key. Errors of the framework's own work must come out marked by `patching.theirs`."""

    work: Work
    kernel_id: str  # these two name it in a file of recorded configs
    record_key: str
    signature: str | None = None  # as `Entry.signature`, where that is enough to know the tuning again
    checked = True  # False if the program turned the tuner's correctness check off

    @abstractmethod
    def load(self) -> Winner | None:
        """The stored winner."""

    @abstractmethod
    def sweep(self, store: bool) -> Winner:
        """Time the candidates. With `store`, the framework saves the result; without, it reuses no timing."""

    @abstractmethod
    def time_again(self, stored: Winner) -> Winner | None:
        """After a sweep: the stored winner with its present latency, or None if it fails."""

    @abstractmethod
    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        """After a sweep: the contents of the entries that make this the stored winner."""

    @abstractmethod
    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        """A flat config as a winner, and whether it is among the candidates."""

    @abstractmethod
    def prepare(self, winner: Winner) -> Winner:
        """Compile or load its kernel, without launching it."""

    def evidence(self) -> list[tuple[str, Place]]:
        """Kinds and places of further entries that belong to the winner."""
        return []


def record_key(elements: Iterable[object]) -> str:
    return json.dumps([repr(element) for element in elements])
