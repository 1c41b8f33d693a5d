"""What differs between two states."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.entry import Entry, strict_json
from cachectl.formats import FORMATS
from cachectl.select import base_arch
from cachectl.store.state import State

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
    sources: dict[str, str] = field(default_factory=dict)  # by B's id, where they were asked for

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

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
    """Code digests are needed only where the exact ones differ."""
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


def _by_place_in_file(entry: Entry) -> Hashable:
    return None if entry.files else (entry.kind, entry.key.partition("/")[2], entry.gpu)


def _by_kernel(entry: Entry) -> Hashable:
    known = entry.name is not None and entry.signature is not None
    return (entry.kind, entry.name, entry.signature, entry.gpu, base_arch(entry.arch)) if known else None


# Tried in this order. Hashes differ between releases, so keys alone would pair nothing there.
_IDENTITIES: tuple[Callable[[Entry], Hashable], ...] = (
    lambda entry: (entry.id, entry.gpu),
    lambda entry: entry.id,
    _by_place_in_file,
    lambda entry: entry.function and (entry.label, _by_kernel(entry) or entry.kind, entry.gpu),
    _by_kernel,
)


def _unique(entries: Sequence[Entry], identity: Callable[[Entry], Hashable]) -> dict[Hashable, int]:
    """Positions of the entries that nothing else on their side could be mistaken for."""
    positions: dict[Hashable, int] = {}
    for position, entry in enumerate(entries):
        value = identity(entry)
        positions[value] = -1 if value in positions else position
    return {value: position for value, position in positions.items() if value and position >= 0}


def _pair(a: Sequence[Entry], b: Sequence[Entry]) -> dict[int, int]:
    pairs: dict[int, int] = {}
    for identity in _IDENTITIES:
        if len(pairs) == min(len(a), len(b)):
            break
        in_b, taken = _unique(b, identity), set(pairs.values())
        for value, i in _unique(a, identity).items():
            j = in_b.get(value)
            if j is None or i in pairs or j in taken:
                continue
            if a[i].id == b[j].id or not (a[i].function and b[j].function and a[i].function != b[j].function):
                pairs[i] = j
    return pairs


def compare(a: State, in_a: Sequence[Entry], b: State, in_b: Sequence[Entry], threshold: float) -> Diff:
    in_a, in_b = a.with_digests(in_a), b.with_digests(in_b)
    positions = _pair(in_a, in_b)
    paired_b = set(positions.values())
    diff = Diff(
        added=_sorted([entry for j, entry in enumerate(in_b) if j not in paired_b]),
        removed=_sorted([entry for i, entry in enumerate(in_a) if i not in positions]),
    )
    pairs = [(in_a[i], in_b[j]) for i, j in positions.items()]
    rebuilt = [pair for pair in pairs if pair[0].digest != pair[1].digest and pair[0].files]
    code_a, code_b = (
        {(entry.id, entry.digest): entry.code for entry in state.with_code([pair[side] for pair in rebuilt])}
        for side, state in enumerate((a, b))
    )
    for old, new in pairs:
        old, new = (
            old._replace(code=code_a.get((old.id, old.digest))),
            new._replace(code=code_b.get((new.id, new.digest))),
        )
        if what := differences(old, new, threshold):
            diff.changed.append(Changed(old, new, what))
        else:
            diff.same += 1
    diff.changed.sort(
        key=lambda each: (math.inf if each.ratio is None else -each.ratio, each.b.label, each.b.id)
    )
    return diff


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
