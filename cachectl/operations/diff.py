"""What differs between two states."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.bundle.tables import changes_table
from cachectl.entry import Entry, strict_json
from cachectl.formats import FORMATS
from cachectl.operations.pairing import pair
from cachectl.reprs import short_repr
from cachectl.state import INSTRUCTIONS, State, code_digests

DEFAULT_THRESHOLD = 0.15


class Changed(NamedTuple):
    a: Entry
    b: Entry
    what: list[str]

    @property
    def ratio(self) -> float | None:
        """B's latency over A's: above 1 is slower."""
        return (
            self.b.latency_ms / self.a.latency_ms
            if self.a.latency_ms and self.b.latency_ms is not None
            else None
        )


@dataclass
class Diff:
    added: list[Entry] = field(default_factory=list)
    removed: list[Entry] = field(default_factory=list)
    changed: list[Changed] = field(default_factory=list)  # worst first
    same: int = 0
    sources: dict[str, str] = field(default_factory=dict)  # source diffs by B's id, if they were requested

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __repr__(self) -> str:
        return short_repr(self, "added", "removed", "changed", "same")

    def to_arrow(self) -> Any:
        """A row for each changed, added and removed entry."""
        return changes_table(self.changed, self.added, self.removed)

    def to_json(self) -> dict[str, Any]:
        changed = [
            {
                "a": each.a.to_json(),
                "b": each.b.to_json(),
                "what": each.what,
                "ratio": strict_json(each.ratio),
            }
            | ({"source_diff": self.sources[each.b.id]} if each.b.id in self.sources else {})
            for each in self.changed
        ]
        added, removed = ([entry.to_json() for entry in side] for side in (self.added, self.removed))
        return {"added": added, "removed": removed, "changed": changed, "same": self.same}


def differences(a: Entry, b: Entry, threshold: float = DEFAULT_THRESHOLD) -> list[str]:
    """The aspects in which two entries differ. `code` must be set only if their exact digests differ."""
    what = []
    if a.digest != b.digest and ((a.code and b.code and a.code != b.code) or a.state != b.state):
        what.append("code")
    if a.config != b.config and strict_json(a.config) != strict_json(b.config):  # NaN equals itself as text
        what.append("config")
    if a.latency_ms is not None and b.latency_ms is not None:
        margin = abs(b.latency_ms - a.latency_ms) - threshold * abs(a.latency_ms)
        if margin > 1e-12 * abs(a.latency_ms):
            what.append("latency")
    return what


def compare(a: State, in_a: Sequence[Entry], b: State, in_b: Sequence[Entry], threshold: float) -> Diff:
    pairs, removed, added = pair(a.with_digests(in_a), b.with_digests(in_b))
    return compare_pairs(a, b, pairs, threshold, Diff(added=_sorted(added), removed=_sorted(removed)))


def compare_pairs(a: State, b: State, pairs: list[tuple[Entry, Entry]], threshold: float, diff: Diff) -> Diff:
    """Adds to `diff`. The entries must have their digests."""
    rebuilt = [(old, new) for old, new in pairs if old.digest != new.digest and old.files]
    read_a, read_b = _with_code(a, [old for old, _ in rebuilt]), _with_code(b, [new for _, new in rebuilt])
    for old, new in pairs:
        old, old_instructions = read_a.get((old.id, old.digest), (old._replace(code=None), None))
        new, new_instructions = read_b.get((new.id, new.digest), (new._replace(code=None), None))
        what = differences(old, new, threshold)
        if (
            "code" in what
            and old.state == new.state
            and old_instructions
            and old_instructions == new_instructions
        ):
            what[what.index("code")] = "compiler"
        elif what and old.producer and new.producer and old.producer != new.producer:
            what.append("compiler")
        if what:
            diff.changed.append(Changed(old, new, what))
        else:
            diff.same += 1
    diff.changed.sort(
        key=lambda each: (math.inf if each.ratio is None else -each.ratio, each.b.label, each.b.id)
    )
    return diff


def _with_code(state: State, entries: list[Entry]) -> dict[tuple[str, str | None], tuple[Entry, str | None]]:
    """By id and digest: each entry with its `code`, and a digest of its instructions alone."""
    if not state.has_contents:
        return {(entry.id, entry.digest): (entry, entry.fact(INSTRUCTIONS)) for entry in entries}
    listed = {entry.id: entry for entry in entries}
    return {
        (read.id, read.digest): (listed[read.id]._replace(code=code), instructions)
        for read, (code, instructions) in state.each(code_digests, entries)
    }


def _sorted(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.kind, entry.label, entry.signature or "", entry.id))


def source_diffs(a: State, b: State, changed: Sequence[Changed]) -> Iterator[tuple[str, str]]:
    """For each change of code, B's id and a unified diff of what was generated."""
    from difflib import unified_diff

    changed = [each for each in changed if "code" in each.what]
    old, new = (
        {entry.id: FORMATS[entry.family].code(entry, files) or "" for entry, files in state.read(entries)}
        for state, entries in ((a, [each.a for each in changed]), (b, [each.b for each in changed]))
    )
    for each in changed:
        sides = (old.get(each.a.id, "").splitlines(), new.get(each.b.id, "").splitlines())
        names = (f"a/{each.a.label} {each.a.id[:8]}", f"b/{each.b.label} {each.b.id[:8]}")
        yield each.b.id, "\n".join(unified_diff(*sides, *names, lineterm=""))
