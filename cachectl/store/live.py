"""Native caches, where they lie, as a state."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from cachectl import parallel
from cachectl.entry import Entry, File, Files, exact_digest
from cachectl.formats import FORMATS
from cachectl.formats.base import Memo, Scan
from cachectl.locations import Cache, Locations
from cachectl.store import facts, index
from cachectl.store.state import State


class Live(State):
    """Scans each cache once, so make a new one to see later changes."""

    def __init__(
        self,
        locations: Locations,
        *,
        name: str = "live",
        use_index: bool = True,
        use_facts: bool = True,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.locations, self.name = locations, name
        self.notify = notify or (lambda note: None)
        self._use_index, self._use_facts = use_index, use_facts
        self._scans: dict[Cache, Scan] = {}
        self._facts: dict[Cache, facts.Facts] = {}
        self._checksums: dict[Cache, facts.Facts] = {}

    def scan(self, cache: Cache) -> Scan:
        if cache not in self._scans:
            self._scans[cache] = self._scan(cache)
            for note in self._scans[cache].notes:
                self.notify(note)
        return self._scans[cache]

    def _scan(self, cache: Cache) -> Scan:
        if cache.unreachable:
            scan = Scan()
            scan.notes.append(f"{cache.unreachable}, so that database is left out")
            return scan
        memo = index.load(cache) if self._use_index else Memo()
        scan = FORMATS[cache.family].scan(cache, memo)
        if self._use_index:
            index.save(cache, memo, len(scan.entries))
        if scan.entries and (known := self._facts_of(cache)):
            scan.entries = [facts.with_facts(entry, known) for entry in scan.entries]
        return scan

    def _facts_of(self, cache: Cache) -> facts.Facts:
        if cache not in self._facts:
            self._facts[cache] = facts.load(cache) if self._use_facts else {}
        return self._facts[cache]

    def entries(self) -> list[Entry]:
        """Of an entry that several roots hold, the copy that the framework would use."""
        entries: list[Entry] = []
        for cache in self.locations.caches:
            found = self.scan(cache).entries
            if not cache.writable:
                seen = {entry.id for entry in entries}
                found = [entry for entry in found if entry.id not in seen]
            entries += found
        return entries

    def own_entries(self) -> list[Entry]:
        """Those that can be changed."""
        return [
            entry for cache in self.locations.caches if cache.writable for entry in self.scan(cache).entries
        ]

    def trash(self) -> list[str]:
        return [path for cache in self.locations.caches if cache.writable for path in self.scan(cache).trash]

    def find(self, family: str, key: str) -> Entry | None:
        for cache in self.locations.caches:
            if cache.family == family and (entry := FORMATS[family].find(cache, key)):
                return facts.with_facts(entry, self._facts_of(cache))
        return None

    def cache_of(self, entry: Entry) -> Cache:
        caches = [cache for cache in self.locations.caches if cache.family == entry.family]
        if len(caches) == 1:
            return caches[0]
        return next((c for c in caches if entry.path == os.path.join(c.path, entry.key)), caches[0])

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        """Each entry is described and checked again from its contents: the index is not trusted here."""
        for cache, run in groupby(entries, self.cache_of):
            listed = list(run)
            if len(listed) < parallel.MINIMUM_ITEMS or not listed[0].files:  # rows are read a file at a time
                yield from self._read(cache, listed, self.notify)
                continue
            self._facts_of(cache), self._checksums_of(cache)  # once, and not in each worker
            for found, notes in parallel.spread(partial(self._read_as_tuples, cache), listed, chunk_size=16):
                for note in notes:
                    self.notify(note)
                for row, files in found:
                    yield Entry._make(row), {name: File._make(file) for name, file in files}

    def _read_as_tuples(self, cache: Cache, entry: Entry) -> tuple[list[Any], list[str]]:
        notes: list[str] = []
        found = self._read(cache, [entry], notes.append)
        return [
            (tuple(each), [(name, tuple(f)) for name, f in files.items()]) for each, files in found
        ], notes

    def _read(
        self, cache: Cache, entries: list[Entry], notify: Callable[[str], None]
    ) -> Iterator[tuple[Entry, Files]]:
        adapter, listed = FORMATS[cache.family], {entry.id: entry for entry in entries}
        notes: list[str] = []
        for entry, files in adapter.read(cache, list(listed.values()), notes):
            entry = facts.with_facts(entry, self._facts_of(cache))
            before = listed[entry.id]
            if entry.signature is None and entry.mark == before.mark:  # learnt from related entries
                entry = entry._replace(signature=before.signature)
            if entry.state == "ok" and (
                problem := adapter.check(entry, files) or self._mismatch(entry, files)
            ):
                entry = entry._replace(state="damaged", problem=problem)
            yield entry._replace(digest=exact_digest(files)), files
        for note in notes:
            notify(note)

    def _checksums_of(self, cache: Cache) -> facts.Facts:
        if cache not in self._checksums:
            self._checksums[cache] = facts.load_checksums(cache)
        return self._checksums[cache]

    def recorded_checksums(self, entry: Entry, files: Files) -> dict[str, str]:
        recorded = self._checksums_of(self.cache_of(entry))
        return facts.checksums_for(entry, files, recorded) if recorded else {}

    def _mismatch(self, entry: Entry, files: Files) -> str | None:
        for name, recorded in self.recorded_checksums(entry, files).items():
            if name in files and not files[name].sha256.startswith(recorded):
                return f"{name} does not match the checksum recorded when the entry was written"
        return None

    def touched_since(self, entry: Entry, time_ns: int) -> bool:
        """Whether a listed entry has been written or used since then."""
        stamp = FORMATS[entry.family].stamp(entry)
        last_used = facts.with_facts(entry, self._facts_of(self.cache_of(entry))).last_used
        return (stamp is not None and changed_at(stamp) > time_ns) or last_used != entry.last_used


def changed_at(stamp: str) -> int:
    return int(stamp.partition(":")[0])
