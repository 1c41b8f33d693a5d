"""What a hooked process asks of the root or the remote at a miss, and the answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from cachectl.formats import FORMATS
from cachectl.machine.target import Target
from cachectl.model.entry import Entry, Files


class Question(NamedTuple):
    ids: list[str]  # any one of these will do; the first is preferred
    timing_ids: list[str]  # these come along with it
    target: Target
    program_id: str | None = None  # if the process knows it already
    alias: str | None = None  # failing those ids, an entry with this fact may do
    passed_over: frozenset[tuple[str | None, str | None]] = frozenset()  # by digest and program

    def accepts(self, entry: Entry) -> bool:
        is_other_program = self.program_id and entry.program_id not in (None, self.program_id)
        is_passed_over = (entry.digest, entry.program_id) in self.passed_over
        is_immovable = FORMATS[entry.family].why_immovable(entry)
        return entry.state == "ok" and not (is_other_program or is_passed_over or is_immovable)

    def without(self, entry: Entry) -> Question:
        return self._replace(passed_over=self.passed_over | {(entry.digest, entry.program_id)})


class Answer(NamedTuple):
    contents: list[tuple[Entry, Files]]  # the entry first, then its timings; empty if there is none to take
    objection: str | None = None  # why the remote's entry does not fit this machine
    problem: str | None = None
    is_unreachable: bool = False  # the problem is with the remote as a whole, so asking again is pointless
    replaced_digests: frozenset[str | None] = frozenset()  # of the versions that this one has come after
    facts_for_build: Mapping[str, Any] = {}  # for an entry that is built instead
