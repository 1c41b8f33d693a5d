"""`Catalog`: which of a remote's files count at one moment, and the rows that they list.

No file ever changes. A compaction adds an index, which retires the files that it replaces, and those are deleted
later. So nobody takes a lock, and a reader that finds a file gone only has to list the remote again.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import TypeVar

from cachectl.bundle import arrow
from cachectl.bundle.reader import Bundle, by_digest
from cachectl.errors import BadInput, NewerFormat, Unavailable
from cachectl.model.entry import ALIAS, Entry, Files
from cachectl.remote.catalog import files
from cachectl.remote.catalog.files import INDEXES, MANIFESTS, PACKS, WITHDRAWALS
from cachectl.remote.catalog.index import Index
from cachectl.remote.catalog.rows import Row, decode
from cachectl.remote.transports.storage import Storage
from cachectl.util.grouping import grouped

T = TypeVar("T")

PARALLEL_REQUESTS = 16
_REPAIR_ADVICE = "if that lasts, delete that file and push its entries again"
_ATTEMPTS = 20
_OPEN_PACKS = 32


class Compacted(Exception):
    """A compaction has deleted a file since the remote was listed."""


def despite_compaction(storage: Storage, attempt: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS):
        with suppress(Compacted):
            return attempt()
    raise Unavailable(f"files in {storage.name} keep being deleted; give `cachectl prune` a longer --grace")


class Catalog:
    def __init__(
        self, storage: Storage, *, is_for_lookups: bool = False, earlier: Catalog | None = None
    ) -> None:
        """With `is_for_lookups`, indexes are not downloaded whole. What `earlier` has read is not read again."""
        self.storage, self._is_for_lookups, self.listed_at = storage, is_for_lookups, time.time()
        self.problems: dict[str, str] = {}  # by path, why a file is left out
        self.retired: dict[str, float] = {}  # by path, since when
        self.indexes: dict[str, Index] = {}
        self.pack = lru_cache(_OPEN_PACKS)(self._pack)  # a `Bundle` remembers its footer
        # A file is written before the one that lists it, so it is looked for afterwards.
        self._index_files = storage.files(INDEXES)
        self.files = self._index_files | storage.files(WITHDRAWALS) | storage.files(MANIFESTS)
        self.files |= storage.files(PACKS)
        if self._has_other_indexes():
            raise Compacted
        self._open_indexes(earlier.indexes if earlier else {})
        # The rows of the manifests and withdrawals that no index holds yet, by path.
        self.unmerged: dict[str, list[Row]] = self._read_unmerged(earlier.unmerged if earlier else {})
        self._by_id = grouped(
            (row for rows in self.unmerged.values() for row in rows), lambda row: row.entry.id
        )
        if pack := self._pack_of_a_lost_index():
            self.problems[INDEXES] = (
                f"{storage.name} has lost its index, and nothing lists {pack}; for each such pack, run "
                f"`cachectl push {storage.name} --in {storage.name}/{PACKS}/NAME`, then delete the pack"
            )

    def _pack_of_a_lost_index(self) -> str | None:
        """A killed writer also leaves a pack that nothing lists, but that is not the oldest one."""
        if self.in_use(INDEXES):
            return None
        oldest = min(self.in_use(PACKS), key=lambda path: self.files[path].written, default=None)
        if oldest is None or oldest.replace(PACKS, MANIFESTS, 1) in self.files:
            return None
        return oldest if files.version_of(self.storage, may_be_new=True) == files.FORMAT else None

    def in_use(self, directory: str) -> list[str]:
        """The paths of the files in it that are not retired, oldest first."""
        own = (path for path in self.files if path.startswith(f"{directory}/") and files.is_own_name(path))
        return sorted(path for path in own if path not in self.retired)

    def rows(self, ids: Collection[str] | None = None) -> list[Row]:
        """All withdrawals and all versions that can be read, or those with these ids."""
        rows = [row for id in (self._by_id if ids is None else ids) for row in self._by_id.get(id, ())]
        for index in self.indexes.values():
            try:
                with self._noticing_compaction():
                    rows += index.rows(ids)
            except BadInput as error:
                raise BadInput(_with_advice(error)) from None
        readable = {pack for pack in {row.pack for row in rows} if not pack or self._has_pack(pack)}
        return [row for row in rows if row.pack in readable]

    def ids_with_alias(self, alias: str) -> set[str]:
        with self._noticing_compaction():
            return self._ids_by_alias.get(alias, set()).union(
                *(i.ids_with_alias(alias) for i in self.indexes.values())
            )

    @cached_property
    def _ids_by_alias(self) -> dict[str, set[str]]:
        entries = (row.entry for rows in self.unmerged.values() for row in rows)
        by_alias = grouped(entries, lambda entry: str(entry.fact(ALIAS)))
        return {alias: {entry.id for entry in own} for alias, own in by_alias.items()}

    def pack_sizes(self) -> dict[str, int]:
        """By name, the unpacked size of each pack that is in use and listed."""
        sizes = Counter[str]()
        for rows in self.unmerged.values():
            for row in rows:
                sizes[row.pack] += row.entry.size
        listed = dict(sizes) | {n: size for i in self.indexes.values() for n, size in i.pack_sizes.items()}
        return {name: size for name, size in listed.items() if name and self._has_pack(name)}

    def unlisted_packs(self) -> list[str]:
        """The packs of pushes that are under way, were killed, or have lost their manifests."""
        listed = {*self.pack_sizes(), *(path.rpartition("/")[2] for path in self.in_use(MANIFESTS))}
        return [path for path in self.in_use(PACKS) if path.rpartition("/")[2] not in listed]

    def unclean_files(self) -> list[str]:
        """Those of earlier releases, whose facts may hold a program's private values."""
        return sorted(path for path in self.files if files.is_own_name(path) and not files.is_clean(path))

    def unpack(self, name: str, rows: Sequence[Row]) -> Iterator[tuple[Entry, Files]]:
        """The contents of these rows of one pack. May raise `Compacted`."""
        pack, wanted = self.pack(name), by_digest([row.entry for row in rows])
        try:
            with self._noticing_compaction():
                yield from pack.take(wanted, {row.row_group for row in rows if row.row_group is not None})
                yield from pack.take(wanted)  # release 0.1 names no row groups, and other tools may regroup
                if wanted:
                    raise BadInput(f"{pack.name} lacks entries that its manifest lists")
        except BadInput as error:
            raise BadInput(_with_advice(error)) from None

    def _in_parts(self, path: str) -> Bundle:
        """The file, of which only the parts that are needed will be downloaded."""
        opener, is_in_bucket = partial(self.storage.open, path), not self.storage.is_local
        return Bundle(f"{self.storage.name}/{path}", opener=opener, is_in_bucket=is_in_bucket)

    def _pack(self, name: str) -> Bundle:
        return self._in_parts(f"{PACKS}/{name}")

    @contextmanager
    def _noticing_compaction(self) -> Iterator[None]:
        """Raises `Compacted` if the block fails to read a file that a compaction may have deleted."""
        try:
            yield
        except (Unavailable, BadInput, OSError):
            if self._has_other_indexes():
                raise Compacted from None
            raise

    def _has_other_indexes(self) -> bool:
        return bool((self.storage.files(INDEXES).keys() ^ self._index_files.keys()) - {files.FIRST_INDEX})

    def _open_indexes(self, opened: dict[str, Index]) -> None:
        for path in reversed(self.in_use(INDEXES)):  # the newest has usually retired all the others
            if path in self.retired:
                continue
            try:
                with self._noticing_compaction():
                    read = self._in_parts if self._is_for_lookups else self._download
                    self.indexes[path] = index = opened.get(path) or Index(read(path))
            except BadInput as error:
                self.problems[path] = _with_advice(error)
                continue
            self.retired |= {file: max(at, self.retired.get(file, 0)) for file, at in index.retires.items()}
        self.indexes = {path: index for path, index in self.indexes.items() if path not in self.retired}
        self.problems = {path: problem for path, problem in self.problems.items() if path not in self.retired}

    def _download(self, path: str) -> Bundle:
        opener = partial(arrow.load().BufferReader, self.storage.read(path))
        return Bundle(f"{self.storage.name}/{path}", opener=opener)

    def _read_unmerged(self, read: dict[str, list[Row]]) -> dict[str, list[Row]]:
        def rows_in(path: str) -> list[Row] | None:
            if path in read:
                return read[path]
            return self.withdrawals_in(path) if path.startswith(WITHDRAWALS) else self._versions_in(path)

        paths = self.in_use(WITHDRAWALS) + self.in_use(MANIFESTS)
        with self._noticing_compaction(), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            found = zip(paths, pool.map(rows_in, paths), strict=True)
            return {path: rows for path, rows in found if rows is not None}

    def withdrawals_in(self, path: str) -> list[Row]:
        """Damage here stops the reader, which would otherwise serve what was withdrawn."""
        try:
            rows = decode(self._download(path))
        except NewerFormat:
            raise
        except BadInput as error:
            raise BadInput(
                error.cause, advice="delete that file, and run its `cachectl invalidate` again"
            ) from None
        return [row._replace(pack="") for row in rows]

    def _versions_in(self, path: str) -> list[Row] | None:
        """A damaged push is left out, so that it stops nobody. The next push sends its entries again."""
        name = path.rpartition("/")[2]
        try:
            rows = decode(self._download(path))
        except BadInput as error:
            self.problems[path] = _with_advice(error)
            return None
        pushed_at = files.time_in(name)
        return [row._replace(push=name, pack=name, pushed_at=row.pushed_at or pushed_at) for row in rows]

    def _has_pack(self, name: str) -> bool:
        path = f"{PACKS}/{name}"
        if path in self.retired:
            return False
        # NFS may serve a stale listing, so check the file itself. A bucket's listing is current, and a bucket
        # may deny a request for a missing file.
        if path in self.files or (self.storage.is_local and self.storage.is_file(path)):
            return True
        advice = "push its entries again, and `cachectl prune --compact --in` the remote to forget it"
        self.problems[path] = f"{self.storage.name}/{path} is listed, but gone; {advice}"
        return False


def _with_advice(error: BadInput) -> str:
    """A newer release's file is not damaged, and nobody should be told to delete it."""
    return str(error) if isinstance(error, NewerFormat) else f"{error.cause}; {_REPAIR_ADVICE}"
