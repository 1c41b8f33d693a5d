"""What was observed about entries and is not in their files: Python name, GPU, last use, checksums.

A fact is tied to an entry's id and `mark`, so it does not pass to other contents under the same key.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachectl.entry import LATEST_TIME, Entry, Files
from cachectl.formats import FORMATS
from cachectl.formats.base import as_text
from cachectl.locations import Cache
from cachectl.store import journal

_FACTS = "facts.jsonl"
_CHECKSUMS = "checksums.jsonl"  # apart, because listings never need them
_TEXTS = ("function", "arguments", "gpu")
_TIMES = ("created", "last_used")
_CHECKSUM_DIGITS = 16

Facts = dict[str, dict[str, Any]]
Checksums = tuple[str, str]  # what they are tied to, and the files' sums


def _subject(entry: Entry) -> str:
    return entry.id[: journal.SUBJECT_LENGTH]


def _tie(entry: Entry) -> str:
    return f"{_subject(entry)}/{entry.mark}"


class Reader:
    """Asked about one entry at a time, as by hooks, it reads each file once and answers as of then."""

    def __init__(self) -> None:
        self._lookups: dict[str, journal.Lookup] = {}

    def facts(self, cache: Cache, entries: Sequence[Entry] | None = None) -> Facts:
        path = cache.shared(_FACTS)
        return journal.load(path) if entries is None else self._about(path, entries)

    def checksums(self, cache: Cache, entries: Sequence[Entry]) -> Facts:
        return self._about(cache.shared(_CHECKSUMS), [entry for entry in entries if entry.files])

    def _about(self, path: str, entries: Sequence[Entry]) -> Facts:
        subjects = {_subject(entry).encode() for entry in entries}
        if len(subjects) != 1:
            return journal.load(path, subjects) if subjects else {}
        if path not in self._lookups:
            self._lookups[path] = journal.Lookup(path)
        return self._lookups[path].load(subjects)


def record(cache: Cache, observations: Iterable[tuple[Entry, Mapping[str, Any]]]) -> None:
    """Add to what is known. `function`, `arguments`, `gpu`, `created` and `last_used` become entry fields."""
    journal.append(cache.shared(_FACTS), ((_tie(entry), dict(seen)) for entry, seen in observations))


def adopt(cache: Cache, entries: Iterable[Entry]) -> None:
    """Make the facts that these entries carry the only ones known of them."""

    def updates() -> Iterator[tuple[str, dict[str, Any] | None]]:
        for entry in entries:
            if known_before:
                yield _tie(entry), None
            fields = {
                name: value for name in (*_TEXTS, *_TIMES) if (value := getattr(entry, name)) is not None
            }
            if carried := (entry.facts or {}) | fields:
                yield _tie(entry), carried

    known_before = os.path.exists(cache.shared(_FACTS))
    journal.append(cache.shared(_FACTS), updates())


def forget(cache: Cache, entries: Iterable[Entry]) -> None:
    if os.path.exists(cache.shared(_FACTS)):
        journal.append(cache.shared(_FACTS), ((_tie(entry), None) for entry in entries))


def with_facts(entry: Entry, facts: Facts) -> Entry:
    known = facts.get(_tie(entry))
    if not known:
        return entry
    row: list[Any] = list(entry)
    others = None
    for name, value in known.items():
        if name not in _FIELDS:
            others = {**(others or {}), name: value}
        elif not (name == "gpu" and entry.gpu):  # what the files say wins
            position, checked = _FIELDS[name]
            row[position] = checked(value)
    row[_OTHERS] = others
    # A Triton tuning names no compiler. A module's key does not depend on one, so it belongs to none.
    if entry.producer is None and "producer" in known and entry.kind != "triton-module":
        row[_PRODUCER] = as_text(known["producer"])
    return tuple.__new__(Entry, row)  # `_replace` is several times slower, and this runs for every entry


def _as_time(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < LATEST_TIME else None


_FIELDS: dict[str, tuple[int, Callable[[object], object]]] = {
    name: (Entry._fields.index(name), as_text if name in _TEXTS else _as_time) for name in (*_TEXTS, *_TIMES)
}
_OTHERS, _PRODUCER = map(Entry._fields.index, ("facts", "producer"))


def checksums_of(entry: Entry, files: Files, path: str) -> Checksums | None:
    """Checksums of an entry that lies, or is staged, at `path`.

    Builds are not reproducible, so they are tied to this one publication: a rebuild is not damage.
    """
    adapter = FORMATS[entry.family]
    publication = adapter.publication(path, files)
    mark = adapter.commit_mark(files)  # only a list of the others, which may be shortened
    # One string, because a dictionary for each of 100,000 entries would take a hundred megabytes.
    sums = "/".join(
        f"{file.sha256[:_CHECKSUM_DIGITS]} {name}" for name, file in files.items() if name != mark
    )
    return None if publication is None else (f"{_subject(entry)}/{publication}", sums)


def checksums_for(entry: Entry, files: Files, recorded: Facts) -> dict[str, str]:
    """The first digits of each file's SHA-256, if they were recorded for this publication of the entry."""
    if not recorded:
        return {}
    publication = FORMATS[entry.family].publication(entry.path, files)
    sums = as_text(recorded.get(f"{_subject(entry)}/{publication}", {}).get("sha256")) or ""
    return {name: digits for digits, _, name in (part.partition(" ") for part in sums.split("/")) if name}


def record_checksums(cache: Cache, checksums: Iterable[Checksums]) -> None:
    journal.append(cache.shared(_CHECKSUMS), ((tie, {"sha256": sums}) for tie, sums in checksums))


def forget_checksums(cache: Cache, entries: Sequence[Entry]) -> None:
    journal.append(cache.shared(_CHECKSUMS), ((tie, None) for tie in Reader().checksums(cache, entries)))
