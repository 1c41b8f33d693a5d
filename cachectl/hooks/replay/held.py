"""Choices that are built into an entry, as a matrix product's kernel is into its graph. A fact lists them."""

from __future__ import annotations

from typing import Any, NamedTuple

from cachectl.hooks.serve.tuning import RecordName
from cachectl.model.entry import Entry

CHOICES = "choices"  # the fact
TIMINGS_MS = "timings_ms"  # the field of a config with the times on which later choices depend


class HeldChoice(NamedTuple):
    kernel: str
    key: str
    candidates: str
    config: dict[str, Any]

    @property
    def name(self) -> RecordName:
        return RecordName(self.kernel, self.kernel, self.key, self.candidates)


def choices_in(entry: Entry) -> list[HeldChoice] | None:
    """None if they are unknown."""
    stored = entry.fact(CHOICES)
    is_sound = isinstance(stored, list) and all(
        isinstance(each, list | tuple) and list(map(type, each)) == [str, str, str, dict] for each in stored
    )
    return [HeldChoice(*each) for each in stored] if is_sound else None


def without_timings(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name != TIMINGS_MS}
