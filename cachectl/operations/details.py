"""What `show` reports about one entry: its files, related entries and candidates."""

from __future__ import annotations

from typing import Any, NamedTuple

from cachectl.bundle.tables import records_table
from cachectl.entry import Candidate, Entry, Files, strict_json
from cachectl.errors import NoMatch
from cachectl.formats import TIMING_KINDS
from cachectl.formats.candidates import candidates_of, fastest_first
from cachectl.operations.invalidate import related
from cachectl.reprs import short_repr
from cachectl.select import Selector, no_match
from cachectl.state import State
from cachectl.store.versions import mark_superseded


class Details(NamedTuple):
    entry: Entry
    files: Files  # empty in a bundle without contents
    related: list[Entry]
    candidates: list[Candidate]  # fastest first

    def __repr__(self) -> str:
        return short_repr(self, "entry", "files", "related", "candidates")

    @property
    def margin(self) -> float | None:
        """How much slower the runner-up is than the winner: 0.1 means 10%."""
        others = [c.latency_ms for c in self.candidates if c.latency_ms and c.config != self.entry.config]
        return others[0] / self.entry.latency_ms - 1 if others and self.entry.latency_ms else None

    def to_arrow(self) -> Any:
        """A row for each candidate."""
        return records_table(self._candidate_records(), Candidate._fields)

    def _candidate_records(self) -> list[dict[str, Any]]:
        return [strict_json(candidate._asdict()) for candidate in self.candidates]

    def to_json(self) -> dict[str, Any]:
        return self.entry.to_json() | {
            "facts": strict_json(self.entry.facts or {}),
            "contents": [{"name": n, "size": len(f.data), "sha256": f.sha256} for n, f in self.files.items()],
            "related": [entry.to_json() for entry in self.related],
            "candidates": self._candidate_records(),
            "margin": self.margin,
        }


def details(state: State, wanted: str) -> Details:
    entries, selector = mark_superseded(state.entries()), Selector([wanted])
    found = selector.apply(entries)
    if not found:
        raise no_match(selector, entries)
    if len({entry.id for entry in found}) > 1:
        raise NoMatch(f"{wanted} matches {len(found)} entries; `cachectl ls {wanted}` shows their ids")
    entry, others = found[0], related(found, entries)
    if not entry.links and entry.files:  # nothing but the name ties Triton's tunings and kernels together
        same_family = (e for e in entries if e.family == entry.family and e.kind != entry.kind)
        others = [e for e in same_family if e.kernel.may_be(entry.kernel)]
    if not state.has_contents:
        return Details(entry, {}, others, candidates_of(entry, {}))
    evidence = [e for e in others if e.kind in TIMING_KINDS and e.links[0] == entry.links[0]]
    contents = {each.id: (each, files) for each, files in state.read([entry, *evidence])}
    if entry.id not in contents:
        raise NoMatch(f"{entry.id[:8]} was removed a moment ago")
    candidates = fastest_first(c for each, files in contents.values() for c in candidates_of(each, files))
    read, files = contents[entry.id]
    return Details(read._replace(superseded=entry.superseded), files, others, candidates)
