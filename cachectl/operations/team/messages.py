"""What a hooked process asks of the remote at a miss, and the answer. Importing this loads no remote code."""

from __future__ import annotations

from typing import NamedTuple

from cachectl.entry import Entry, Files
from cachectl.formats import FORMATS
from cachectl.machine.target import Target


class Question(NamedTuple):
    ids: list[str]  # any one of these will do; the first is preferred
    timing_ids: list[str]  # these come along with it
    target: Target
    unusable_digest: str | None = None  # of the outdated version that the process has
    invalidated_at: float | None = None  # what was built before must not come back

    def accepts(self, entry: Entry) -> bool:
        is_invalidated = self.invalidated_at and (entry.built_at or entry.created or 0) <= self.invalidated_at
        is_unusable = self.unusable_digest and entry.digest == self.unusable_digest
        is_immovable = FORMATS[entry.family].why_immovable(entry)
        return entry.state == "ok" and not (is_invalidated or is_unusable or is_immovable)


class Answer(NamedTuple):
    contents: list[tuple[Entry, Files]]  # the entry first, then its timings; empty if there is none to take
    objection: str | None = None  # why the remote's entry does not fit this machine
    problem: str | None = None
    is_unreachable: bool = False  # the problem is with the remote as a whole, so asking again is pointless
