"""Planning the permanent deletion of entries and leftovers."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cachectl.cache import Cache
from cachectl.entry import Entry
from cachectl.errors import NoMatch
from cachectl.filesystem import list_directory, usage
from cachectl.formats import CURATED_KINDS, FORMATS
from cachectl.formats.installed import installed_versions, is_other_version
from cachectl.operations.history.expiry import temporary_files
from cachectl.select import Selector
from cachectl.store import staging
from cachectl.store.live import Live
from cachectl.store.plan import Plan
from cachectl.units import count, parse_size

# In seconds. A younger leftover may belong to a compile that is still running.
LEFTOVER_AGE = 3600


@dataclass(frozen=True)
class PruneRequest:
    selector: Selector
    max_size: int | str | None
    max_files: int | None
    stale: bool
    leftovers: bool

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_size is None else parse_size(self.max_size)

    @property
    def has_budget(self) -> bool:
        return self.max_bytes is not None or self.max_files is not None

    @property
    def is_about_entries(self) -> bool:
        return self.has_budget or self.stale or bool(self.selector)

    def __str__(self) -> str:
        """The request as it would be typed on the command line."""
        flags = {
            "--max-size": self.max_size,
            "--max-files": self.max_files,
            "--stale": "" if self.stale else None,
        }
        words = [
            str(self.selector),
            *(f"{flag} {value}" for flag, value in flags.items() if value is not None),
        ]
        return " ".join(words).strip()


def plan_prune(live: Live, request: PruneRequest, selected: Sequence[Entry]) -> Plan:
    plan = Plan("prune", str(request), keeps_copy=False)
    if request.is_about_entries:
        spared = CURATED_KINDS - request.selector.kinds
        entries = [entry for entry in selected if entry.kind not in spared]
        entries = stale(entries) if request.stale else entries
        plan.remove = (
            over_budget(entries, request.max_bytes, request.max_files) if request.has_budget else entries
        )
        plan.notes += age_notes(plan.remove, request.selector, request.has_budget)
    plan.leftovers = leftovers(live) if request.leftovers else {}
    return plan


def stale(entries: Sequence[Entry]) -> list[Entry]:
    installed = installed_versions()
    if not installed:
        raise NoMatch(
            "--stale compares with the tilelang and Triton installed beside cachectl, and there is neither; "
            "name the old versions with --producer"
        )
    old = {p for p in {entry.producer for entry in entries} if is_other_version(p, installed)}
    return [entry for entry in entries if entry.producer in old]


def over_budget(entries: Sequence[Entry], max_size: int | None, max_files: int | None) -> list[Entry]:
    """The least recently used entries to delete so that the rest fits.

    Rows free no space, so they are kept.
    """
    inodes = _Inodes(entries if max_files is not None else ())
    entries = [entry for entry in entries if entry.files]
    size, excess = sum(entry.size for entry in entries), []
    for entry in sorted(entries, key=lambda entry: (entry.last_used or entry.created or 0, entry.id)):
        if (max_size is None or size <= max_size) and (max_files is None or inodes.total <= max_files):
            break
        excess.append(entry)
        size -= entry.size
        inodes.remove(entry)
    return excess


class _Inodes:
    """Counts inodes as a quota would: the entries' files, and their directories inside the cache."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._own = {e.path: e.files + _own_directories(e) for e in entries if e.files}
        self._sharers = Counter(filter(None, map(_shared_directory, entries)))
        databases = {entry.path for entry in entries if not entry.files}
        above = {directory for entry in entries for directory in _directories_above(entry)}
        # Empty directories such as tilelang's `.staging` are created along with the entries' parents, and
        # count too.
        beside = {child.path for path in above - self._sharers.keys() for child in list_directory(path)}
        empty = sum(map(_empty_directories, beside - above - self._own.keys()))
        self.total = sum(self._own.values()) + len(databases) + len(above) + empty

    def remove(self, entry: Entry) -> None:
        self.total -= self._own.get(entry.path, 0)
        if directory := _shared_directory(entry):
            self._sharers[directory] -= 1
            self.total -= self._sharers[directory] == 0


def _own_directories(entry: Entry) -> int:
    if FORMATS[entry.family].has_subdirectories:
        return sum(1 for _ in os.walk(entry.path))
    return os.path.isdir(entry.path)


def _shared_directory(entry: Entry) -> str | None:
    return FORMATS[entry.family].shared_directory(entry)


def _directories_above(entry: Entry) -> Iterator[str]:
    path = entry.path
    for _ in range(entry.key.count("/") if entry.files else bool(FORMATS[entry.family].subdirectory)):
        yield (path := os.path.dirname(path))


def _empty_directories(path: str) -> int:
    return 0 if usage(path).files else sum(1 for _ in os.walk(path))


def age_notes(entries: Sequence[Entry], selector: Selector, has_budget: bool) -> list[str]:
    if selector.older_than is not None and entries:
        return [
            "--older-than goes by creation, not by last use; --unused-for goes by what hooked runs recorded"
        ]
    if has_budget and (unseen := sum(entry.last_used is None for entry in entries)):
        return [f"no use is recorded for {count(unseen, 'entry')}, so they were ordered by creation"]
    return []


def old_leftovers(live: Live, cache: Cache) -> dict[str, int]:
    """Paths that are safe to delete now, with their sizes."""
    scan, cutoff = live.scan(cache), time.time() - LEFTOVER_AGE
    sizes = {path: usage(path).size for path in scan.trash}
    for path in scan.leftovers + temporary_files(cache.shared()) + staging.contents(cache):
        if (used := usage(path)).modified < cutoff:
            sizes[path] = used.size
    return sizes


def leftovers(live: Live) -> dict[str, int]:
    found = {
        p: size for c in live.locations.caches if c.writable for p, size in old_leftovers(live, c).items()
    }
    return {path: size for path, size in found.items() if not staging.in_use(path)}
