"""`Live`: the frameworks' own caches on disk, read as a `State`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import groupby, islice
from typing import NamedTuple, TypeVar

from cachectl.formats import FORMATS
from cachectl.formats.base.directories import DirectoryFormat
from cachectl.formats.base.memo import Memo
from cachectl.formats.base.scan import Scan
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, Files, exact_digest
from cachectl.states import state
from cachectl.states.state import Batch, Done, State, split, work_through
from cachectl.store import facts, index
from cachectl.store.locations import Locations
from cachectl.util import parallel
from cachectl.util.grouping import grouped

T = TypeVar("T")

_PORTION_ENTRIES = 20_000  # the most entries whose facts and checksums are in memory at once
_MAX_READERS = 4  # each holds a batch of contents, and perhaps its compressed form


class Live(State):
    """Scans each cache once, so create a new instance to see later changes."""

    def __init__(
        self,
        locations: Locations,
        *,
        name: str = "live",
        use_index: bool = True,
        use_facts: bool = True,
        as_columns: bool = False,
        notify: Callable[[str], None] = lambda note: None,
    ) -> None:
        """`as_columns` is for totals only: it skips building the index's entries, so `entries` is incomplete.

        Read its scans with `Scan.values`, which gives the fields as they are stored, without observed facts.
        """
        self.locations, self.name, self.notify = locations, name, notify
        self._use_index, self._use_facts, self._as_columns = use_index, use_facts, as_columns
        self._scans: dict[Cache, Scan] = {}
        self._by_name = grouped(locations.caches, lambda cache: cache.name)

    @cached_property
    def _moved_paths(self) -> set[str]:
        caches = (cache for named in self._by_name.values() for cache in named)
        return {os.path.realpath(cache.path) for cache in caches if cache.is_moved}

    def without_moved(self) -> Live:
        """Only the caches that the settings name. The two share their scans."""
        caches = tuple(cache for cache in self.locations.caches if not cache.is_moved)
        if caches == self.locations.caches:
            return self
        named = copy(self)
        named.locations = self.locations._replace(caches=caches)
        return named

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
        memo = Memo(lambda: index.load(cache), self._as_columns) if self._use_index else Memo()
        scan = FORMATS[cache.family].scan(cache, memo)
        if self._use_index:
            index.save(cache, memo, scan.count())
        if scan.unlisted:  # a program may give each rank a directory inside the usual cache
            scan.leave_to(cache, self._moved_paths)
        if scan.entries and (known := self._facts(cache)):
            scan.entries = [facts.with_facts(entry, known) for entry in scan.entries]
        elif scan.count():
            scan.notes += facts.notes_on_later_release(cache)
        if cache.label:
            scan.entries = [entry._replace(cache=cache.label) for entry in scan.entries]
        return scan

    def _facts(self, cache: Cache, entries: Sequence[Entry] | None = None) -> facts.Facts:
        return facts.load_facts(cache, entries) if self._use_facts else {}

    def entries(self) -> list[Entry]:
        """All entries. If several caches hold the same entry, only one copy is listed.

        That is the first, unless a run has used the copy in a moved cache since: it may have rebuilt that one.
        """
        entries: list[Entry] = []
        positions: dict[str, int] = {}
        indexed = 0
        for cache in self.locations.caches:
            found = self.scan(cache).entries
            if not (found and (cache.label or not cache.writable)):
                entries += found
                continue
            positions |= {entries[at].id: at for at in range(indexed, len(entries))}
            indexed = len(entries)
            for entry in found:
                if (at := positions.get(entry.id)) is None:
                    entries.append(entry)
                elif cache.is_moved and _is_in_use_instead(entry, entries[at]):
                    entries[at] = entry
        return entries

    def observed_entries(self, cache: Cache) -> list[Entry]:
        """All of a cache's entries with their facts, also if the scan has left out either."""
        scan = self.scan(cache)
        entries = scan.entries + [entry for columns in scan.columns for entry in columns.entries]
        known = facts.load_facts(cache) if entries else {}
        return [facts.with_facts(entry, known) for entry in entries]

    def own_entries(self) -> list[Entry]:
        """The entries of the writable caches, including every copy of an entry that several of them hold."""
        return [
            entry for cache in self.locations.caches if cache.writable for entry in self.scan(cache).entries
        ]

    def every_copy(self, entries: Sequence[Entry]) -> list[Entry]:
        """The other copies of these entries in the additional and writable caches, followed by the entries."""
        families = {cache.family for cache in self.locations.caches if cache.label}
        caches = [c for c in self.locations.caches if c.family in families and (c.label or c.writable)]
        ids, given = {entry.id for entry in entries}, {(entry.id, entry.cache) for entry in entries}
        further = (entry for cache in caches for entry in self.scan(cache).entries)
        return [e for e in further if e.id in ids and (e.id, e.cache) not in given] + list(entries)

    def trash(self) -> list[str]:
        return [path for cache in self.locations.caches if cache.writable for path in self.scan(cache).trash]

    def find(self, cache_name: str, key: str) -> Entry | None:
        for cache in self.locations.caches:
            if cache.name == cache_name and (entry := FORMATS[cache.family].find(cache, key)):
                return facts.with_facts(entry._replace(cache=cache.label), self._facts(cache, [entry]))
        return None

    def find_by_fact(self, cache: Cache, name: str, value: str) -> Iterator[Entry]:
        """Some entries whose fact `name`, one of `journal.INDEXED`, has this value.

        Does not list the cache.
        """
        entries = (self.find(cache.name, key) for key in facts.keys_with(cache, value))
        return (entry for entry in entries if entry and entry.fact(name) == value)

    def cache_of(self, entry: Entry) -> Cache:
        caches = self._by_name[entry.cache_name]
        if len(caches) == 1:
            return caches[0]
        return next((c for c in caches if entry.path == os.path.join(c.path, entry.key)), caches[0])

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        """Each entry is described and checked again from its contents: the index is not trusted here."""
        return self.each(lambda entry, files: files, entries)

    def each(self, work: Callable[[Entry, Files], T], entries: Sequence[Entry]) -> Iterator[tuple[Entry, T]]:
        for read, results in self.in_batches(lambda batch: [work(*pair) for pair in batch], entries):
            yield from zip(read, results, strict=True)

    def in_batches(self, work: Callable[[Batch], T], entries: Sequence[Entry]) -> Iterator[Done[T]]:
        portions = self._portions(entries)
        if sum([entry.size for entry in entries]) <= state.BATCH_BYTES:  # all caches share one batch
            yield from work_through(
                work, (pair for portion in portions for pair in portion.read(portion.entries, self.notify))
            )
            return
        for portion in portions:
            if _has_directories(portion.cache):
                yield from portion.spread(work, self.notify)
            else:
                yield from work_through(work, portion.read(portion.entries, self.notify))

    def with_digests(self, entries: Sequence[Entry], others: Sequence[Entry] = ()) -> list[Entry]:
        digests = {(e.id, e.mark): e.digest for e in others if e.digest and _is_known_to_be_ok(e)}
        likely = [e for e in entries if (e.id, e.mark) in digests and not e.digest and _is_known_to_be_ok(e)]
        copies = {
            entry.copy_id: entry
            for cache, some in self._by_portion(likely)
            for entry in _copies_among(cache, some, digests)
        }
        return super().with_digests([copies.get(entry.copy_id, entry) for entry in entries])

    def _by_portion(self, entries: Sequence[Entry]) -> Iterator[tuple[Cache, list[Entry]]]:
        for cache, own in groupby(entries, self.cache_of):
            while some := list(islice(own, _PORTION_ENTRIES if _has_directories(cache) else None)):
                yield cache, some

    def _portions(self, entries: Sequence[Entry]) -> Iterator[_Portion]:
        for cache, some in self._by_portion(entries):
            yield _Portion(cache, some, self._facts(cache, some), facts.load_checksums(cache, some))

    def touched_since(self, entries: Sequence[Entry], time_ns: int) -> Iterator[Entry]:
        """Those of the entries that have been written or used since `time_ns`."""
        for cache, own in grouped(entries, self.cache_of).items():
            known = self._facts(cache, own)
            for entry in own:
                stamp = FORMATS[entry.family].stamp(entry)
                is_written = stamp and changed_at(stamp) > time_ns
                if is_written or facts.with_facts(entry, known).last_used != entry.last_used:
                    yield entry


class _Portion(NamedTuple):
    """Entries to read from one cache, with what was observed about them."""

    cache: Cache
    entries: list[Entry]
    known: facts.Facts
    checksums: facts.Facts

    def read(self, entries: list[Entry], notify: Callable[[str], None]) -> Iterator[tuple[Entry, Files]]:
        adapter, listed = FORMATS[self.cache.family], {entry.id: entry for entry in entries}
        notes: list[str] = []
        for entry, files in adapter.read(self.cache, list(listed.values()), notes):
            entry, before = facts.with_facts(entry, self.known), listed[entry.id]
            if self.cache.label:
                entry = entry._replace(cache=self.cache.label)
            # The scan derived the signature from related entries.
            if entry.signature is None and entry.mark == before.mark:
                entry = entry._replace(signature=before.signature)
            yield facts.checked(entry, files, self.checksums), files
        for note in notes:
            notify(note)

    def spread(self, work: Callable[[Batch], T], notify: Callable[[str], None]) -> Iterator[Done[T]]:
        def perform(job: list[Entry]) -> tuple[list[Done[T]], list[str]]:
            notes: list[str] = []
            return list(work_through(work, self.read(job, notes.append))), notes

        jobs = list(split(self.entries, lambda entry: entry.size))
        results = parallel.spread(perform, jobs, chunk_size=1, max_workers=_MAX_READERS)
        for job, (batches, notes) in zip(jobs, results, strict=True):
            for note in notes:
                notify(note)
            listed = {entry.id: entry for entry in job}
            for entries, result in batches:
                yield [_reuse_equal_values(entry, listed[entry.id]) for entry in entries], result


def _is_known_to_be_ok(entry: Entry) -> bool:
    return entry.state == "ok" and not entry.unknown


def _copies_among(
    cache: Cache, entries: list[Entry], digests: Mapping[tuple[str, str], str]
) -> Iterator[Entry]:
    """The entries that have the digest given for their id and mark, and still match their recorded checksums.

    Every byte is hashed. Only describing and checking the files is saved, which takes as long again.
    """
    adapter = FORMATS[cache.family]
    if not isinstance(adapter, DirectoryFormat):
        return
    checksums = facts.load_checksums(cache, entries)

    def confirm(listed: Entry) -> tuple[str | None, str | None] | None:
        entry, files = adapter.read_as_listed(cache, listed) or (listed, {})
        is_copy = files and exact_digest(files) == digests[entry.id, entry.mark]
        is_intact = is_copy and not facts.checksum_mismatch(entry, files, checksums)
        return (entry.stamp, entry.points_to) if is_intact else None

    for entry, found in zip(
        entries, parallel.spread(confirm, entries, max_workers=_MAX_READERS), strict=True
    ):
        if found:
            stamp, points_to = found
            yield entry._replace(digest=digests[entry.id, entry.mark], stamp=stamp, points_to=points_to)


def _is_in_use_instead(other: Entry, listed: Entry) -> bool:
    return other.state == "ok" and (other.last_used or 0) > (listed.last_used or 0)


def _has_directories(cache: Cache) -> bool:
    """Whether reading can be split up.

    A file of rows or records is read in one go, to get a consistent view.
    """
    return isinstance(FORMATS[cache.family], DirectoryFormat)


def _reuse_equal_values(read: Entry, listed: Entry) -> Entry:
    """Reuse the listed entry's equal values.

    A worker's results are copies, which would double the memory use.
    """
    return Entry._make([old if old == new else new for old, new in zip(listed, read, strict=True)])


def changed_at(stamp: str) -> int:
    return int(stamp.partition(":")[0])
