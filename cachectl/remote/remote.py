"""`Remote`: a shared directory or bucket, read as a `State`. `docs/formats.md` describes its files."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from cachectl.bundle.writer import Packed, Prepare, write_pack
from cachectl.errors import BadInput, NotFound, UsageError
from cachectl.formats import KINDS
from cachectl.machine.elf import Needs, needs_from_json, needs_of
from cachectl.model.entry import NEEDS_HOOKS, Entry, Files
from cachectl.model.program_keys import native_key, program_in
from cachectl.remote.catalog import files, uses
from cachectl.remote.catalog.catalog import Catalog, Compacted, despite_compaction
from cachectl.remote.catalog.files import MANIFESTS, PACKS, WITHDRAWALS
from cachectl.remote.catalog.index import encode_index
from cachectl.remote.catalog.rows import Row, Withdrawals, current, encode, standing
from cachectl.remote.transports.storage import Storage
from cachectl.states.state import (
    BATCH_ENTRIES,
    Notify,
    Progress,
    State,
    code_digest,
    no_progress,
    program_facts,
)
from cachectl.store.conflicts import Slot, rank, slot_of
from cachectl.store.content_check import is_sound
from cachectl.store.facts import projects
from cachectl.util.addresses import REMOTE_MARKER
from cachectl.util.grouping import grouped
from cachectl.util.scratch import scratch_file
from cachectl.util.units import Age, parse_age

# Fetching one entry unpacks its whole row group. Smaller groups than zstd's window would compress worse.
_GROUP_BYTES = 4 << 20


class Listing(NamedTuple):
    catalog: Catalog
    rows: list[Row]
    current: dict[Slot, Row]


class Remote(State):
    is_shared = True

    def __init__(
        self,
        storage: Storage,
        notify: Notify,
        *,
        may_be_new: bool = False,
        ids: Collection[str] | None = None,
        catalog: Catalog | None = None,
    ) -> None:
        """With `ids`, only those entries are seen, and an index is not read whole.

        A `catalog` saves listing the remote again.
        """
        self.name, self.storage, self._notify = storage.name, storage, notify
        self._ids, self._earlier = ids, catalog
        self._last_uses: dict[Slot, float] = {}
        self._project_uses: dict[Slot, list[projects.ProjectUse]] = {}
        self.damaged_notes: list[uses.UseNote] = []  # known after `include_uses`
        self.version = files.FORMAT if catalog else files.version_of(storage, may_be_new)

    @classmethod
    def at(
        cls,
        url: str | os.PathLike[str],
        notify: Notify,
        *,
        may_be_new: bool = False,
        ids: Collection[str] | None = None,
    ) -> Remote:
        storage = Storage(os.fspath(url))
        if storage.is_single_file():
            raise UsageError(
                f"{storage.name} is a file, and a remote is a directory; see `export` and `seed`"
            )
        remote = cls(storage, notify, may_be_new=may_be_new, ids=ids)
        if not may_be_new:
            remote.require_readable()
        return remote

    @cached_property
    def listing(self) -> Listing:
        listing = despite_compaction(self.storage, self._list)
        for _, problem in sorted(listing.catalog.problems.items()):
            self._notify(f"left out: {problem}")
        return listing

    def _list(self) -> Listing:
        given, self._earlier = self._earlier, None
        catalog = given or Catalog(self.storage, is_for_lookups=self._ids is not None)
        rows = catalog.rows(self._ids)
        return Listing(catalog, rows, current(rows))

    def require_readable(self) -> None:
        catalog = self.listing.catalog
        if self.listing.current or (not catalog.problems and (self.listing.rows or catalog.retired)):
            return
        names = (path.rpartition("/")[2] for path in catalog.files if path != files.FIRST_INDEX)
        unlisted = [f"no manifest lists {name}; push again" for name in names if name[0] != "."]
        if causes := sorted(catalog.problems.values()) or sorted(unlisted):
            raise NotFound(f"nothing in {self.name} can be read: {causes[0]}")

    def include_uses(self) -> list[uses.UseNote]:
        """Bring the entries' times of last use up to date. That takes a request for each recent run."""
        notes = uses.read_notes(self.storage)
        self._last_uses, self._project_uses = uses.last_uses(notes), uses.uses_by_projects(notes)
        self.damaged_notes = [note for note in notes if note.is_damaged]
        for note in self.damaged_notes:
            self._notify(f"{self.name}/{note.path} {uses.DAMAGED}; delete that file")
        return notes

    def require_uses_within(self, age: Age | None) -> None:
        """Raise if a run of that period may have used entries that seem unused. Call `include_uses` first."""
        for note in self.damaged_notes:
            if age is not None and note.time > time.time() - parse_age(age):
                raise BadInput(
                    f"{self.name}/{note.path} {uses.DAMAGED}",
                    advice="delete that file to go by the other runs' uses",
                )

    def with_last_use(self, entry: Entry) -> Entry:
        if not (self._last_uses or self._project_uses):
            return entry
        slot = slot_of(entry)  # a run need not have known the program
        slots = {slot, slot._replace(program_id=None)}
        for use in sorted(use for each in slots for use in self._project_uses.get(each, ())):
            entry = projects.with_use(entry, use)
        noted = max(self._last_uses.get(each, 0) for each in slots)
        return entry._replace(last_used=noted) if noted > (entry.last_used or 0) else entry

    def entries(self) -> list[Entry]:
        return [self._entry_of(row) for row in self.listing.current.values()]

    def _entry_of(self, row: Row) -> Entry:
        return self.with_last_use(row.entry)._replace(path=sys.intern(f"{self.name}/{PACKS}/{row.pack}"))

    def of_unknown_kinds(self) -> list[Entry]:
        rows = standing([row for row in self.listing.rows if row.entry.kind not in KINDS])
        return list({(row.entry.id, row.entry.gpu): row.entry for row in rows}.values())

    def unreadable_parts(self) -> list[tuple[str, str]]:
        return [(f"{self.name}/{path}", problem) for path, problem in self.listing.catalog.problems.items()]

    @cached_property
    def withdrawals(self) -> Withdrawals:
        return Withdrawals(self.listing.rows)

    def holds(self, entry: Entry) -> bool:
        """Whether the current version has exactly these contents."""
        return self._row_of(entry) is not None

    def _row_of(self, entry: Entry) -> Row | None:
        """A row of an earlier release names no program, though the entry's may have been read from its files since."""
        slot = slot_of(entry)
        rows = map(self.listing.current.get, (slot, slot._replace(program_id=None)))
        return next((row for row in rows if row and row.entry.digest == entry.digest), None)

    def library_needs(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, list[Needs]]]:
        """The listing has them, so nothing is downloaded."""
        for entry in entries:
            row = self.listing.current.get(slot_of(entry))
            yield entry, needs_from_json(row.needs if row else ())

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        unread = {(slot_of(entry), entry.digest): entry for entry in entries}
        while True:
            catalog = self.listing.catalog
            rows = [row._replace(entry=entry) for entry in unread.values() if (row := self._row_of(entry))]
            try:
                for name, own in grouped(rows, lambda row: row.pack).items():
                    for entry, contents in catalog.unpack(name, own):
                        del unread[slot_of(entry), entry.digest]
                        yield entry, contents
                return
            except Compacted:
                del self.listing

    @property
    def note_of_creation(self) -> str:
        """Every push that makes a remote says so, since the address may be mistyped."""
        return f"made the new remote {self.name}"

    def prepare_to_write(self) -> None:
        """Make a new remote, or raise an old one to the current format."""
        if self.version < files.FORMAT:
            self.storage.write(files.FIRST_INDEX, encode_index([], {}, {}))
            self.storage.write(f"{REMOTE_MARKER}{files.FORMAT}", b"")
            if not self.version:
                self._notify(self.note_of_creation)
            self.version = files.FORMAT

    def upload(
        self,
        name: str,
        state: State,
        entries: Sequence[Entry],
        prepare: Prepare,
        progress: Progress = no_progress,
    ) -> list[Packed]:
        """A pack without entries is not sent."""
        with scratch_file() as path:
            packed = write_pack(path, state, entries, prepare, progress, group_bytes=_GROUP_BYTES)
            if any(each.row_group is not None for each in packed):
                self.storage.publish(f"{PACKS}/{name}", path)
        return packed

    def publish(self, state: State, entries: Sequence[Entry], progress: Progress) -> list[tuple[Entry, bool]]:
        """Upload a pack, and then the manifest that lists it. Says of each entry whether it was sent.

        An entry that an import would refuse is left out: it would stop every pull.
        """
        name, by, now = files.new_name(), files.author(), time.time()
        self.prepare_to_write()
        packed = self.upload(name, state, entries, _prepare_if_sound, progress)
        rows = []
        for entry, group, (code, facts, needs) in (each for each in packed if each.learnt):
            listed = _as_sent(entry._replace(code=code), facts)
            rows.append(self._as_successor(Row(listed, name, name, group, by, now, needs=needs)))
        if rows:
            self.storage.write(f"{MANIFESTS}/{name}", encode(rows, BATCH_ENTRIES))
        return [(each.entry, bool(each.learnt)) for each in packed]

    def _as_successor(self, row: Row) -> Row:
        """The revision rises only if the row would not win by rank, or it would beat a better concurrent push."""
        if not (old := self.listing.current.get(slot_of(row.entry))):
            return row
        revision = old.revision + (rank(row.entry) >= rank(old.entry))
        return row._replace(revision=revision, replaces=old.entry.digest)

    def predecessors(self, entry: Entry) -> set[str | None]:
        """The digests of the versions that this one is known to have come after."""
        row = self.listing.current.get(slot_of(entry))
        return {row and row.replaces, *(each.entry.digest for each in self.withdrawals.of(entry.id))} - {None}

    def withdraw(self, entries: Sequence[Entry]) -> None:
        """Withdraw these entries, with the earlier versions that would take their places."""
        slots, by, now = set(map(slot_of, entries)), files.author(), time.time()
        versions = (row.entry for row in standing(self.listing.rows) if slot_of(row.entry) in slots)
        rows = [Row(entry, pushed_by=by, withdrawn_at=now) for entry in versions]
        self.prepare_to_write()
        self.storage.write(f"{WITHDRAWALS}/{files.new_name()}", encode(rows, BATCH_ENTRIES))


def _as_sent(entry: Entry, facts: dict[str, Any]) -> Entry:
    """A remote lists all programs under the framework's own key, so that one lookup finds them."""
    waiting = {NEEDS_HOOKS: True} if program_in(entry.key) else {}
    return projects.without_local_facts(entry).under(native_key(entry.key)).with_facts(facts | waiting)


def _prepare_if_sound(entry: Entry, contents: Files) -> tuple[Entry, Any] | None:
    """It also learns what the listing states about the entry's files."""
    if not is_sound(entry, contents):
        return None
    facts = program_facts(entry, contents)
    return _as_sent(entry, facts), (code_digest(entry, contents), facts, needs_of(contents))
