"""The store's history: a log of records, manifests that list entries, and packs that hold contents.

Every file is written aside and renamed into place. `docs/formats.md` describes them.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from cachectl.entry import Entry, Files, iso_time
from cachectl.errors import BadInput
from cachectl.filesystem import (
    delete,
    list_directory,
    make_directories,
    read_file,
    replace_file,
    replacing,
    unique_name,
)
from cachectl.formats.base import Change
from cachectl.locations import Locations
from cachectl.store import arrow
from cachectl.store.bundle import Bundle, by_digest
from cachectl.store.bundle_writer import listing, pack, packing_order, write_packed
from cachectl.store.locks import whoami
from cachectl.store.plan import Plan
from cachectl.store.state import Batch, Progress, State, by_entry, no_progress

VERSION = 1
SNAPSHOT = "snapshot"


class Record(NamedTuple):
    """The first line of a file in `log/`."""

    id: str
    operation: str
    time_ns: int
    user: str
    host: str
    caches: dict[str, str]  # by family, where it acted
    detail: str = ""
    manifest: str | None = None  # a snapshot's entries, or those that an operation removed or replaced
    name: str | None = None
    named: bool = False  # by a person, so it never expires
    entries: int = 0
    size: int = 0
    added: int = 0
    replaced: int = 0
    removed: int = 0
    undoable: bool = False
    undoes: Sequence[str] = ()
    group: str | None = None

    def to_json(self) -> dict[str, Any]:
        shown = {name: value for name, value in self._asdict().items() if name not in ("time_ns", "manifest")}
        message = self.detail if self.operation == SNAPSHOT else None
        return shown | {"time": iso_time(self.time_ns / 1e9), "message": message or None}


class Step(NamedTuple):
    """Each further line: one entry's exact digest before and after, None where it was absent."""

    id: str
    before: str | None
    after: str | None


class History:
    LOCK = "history"  # shared while adding to it, exclusive while deleting from it

    def __init__(self, locations: Locations) -> None:
        self.locations, self.directory = locations, locations.store

    def path(self, *names: str) -> str:
        return os.path.join(self.directory, *names)

    def files(self, folder: str) -> list[str]:
        return sorted(
            child.path for child in list_directory(self.path(folder)) if not child.name.startswith(".")
        )

    def record_path(self, record: Record) -> str:
        return self.path("log", f"{record.id}.jsonl")

    def require_known_version(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            stated = read_file(self.path("version")).decode(errors="replace").strip()
            if stated != str(VERSION):
                raise BadInput(
                    f"the store {self.directory} has format version {stated[:20]}, "
                    f"and this release reads up to {VERSION}; upgrade cachectl"
                )

    def _prepare(self, folder: str) -> None:
        self.require_known_version()
        make_directories(self.path(folder))
        if not os.path.exists(self.path("version")):
            replace_file(self.path("version"), f"{VERSION}\n".encode())

    def places(self) -> dict[str, str]:
        writable = (cache for cache in self.locations.caches if cache.writable)
        return {c.family: os.path.realpath(os.path.join(c.path, c.file or "")) for c in writable}

    def records(self, unreadable: list[str] | None = None) -> list[Record]:
        """Newest first."""
        self.require_known_version()
        records = []
        for path in reversed(self.files("log")):
            try:
                with open(path, "rb") as file:
                    stored = json.loads(file.readline())
                records.append(Record(**{name: stored[name] for name in Record._fields if name in stored}))
            except FileNotFoundError:
                continue
            except (OSError, ValueError, TypeError):
                if unreadable is not None:
                    unreadable.append(path)
        return records

    def steps(self, record: Record) -> list[Step]:
        try:
            return [Step(*json.loads(line)) for line in read_file(self.record_path(record)).splitlines()[1:]]
        except (ValueError, TypeError):
            raise BadInput(f"{self.record_path(record)} is damaged; move it away to go on") from None

    def new_record(self, operation: str, families: Iterable[str], **fields: Any) -> Record:
        now, places = time.time_ns(), self.places()
        caches = {family: places[family] for family in sorted(families)}
        return Record(f"{now:020d}-{unique_name()}", operation, now, caches=caches, **whoami())._replace(
            **fields
        )

    def write(self, record: Record, steps: Iterable[Step] = ()) -> Record:
        self._prepare("log")
        lines = map(json.dumps, chain([record._asdict()], steps))
        replace_file(self.record_path(record), ("\n".join(lines) + "\n").encode())
        return record

    def begin(self, plan: Plan, changes: Sequence[Change], manifest: str | None) -> Record:
        record = self.new_record(
            plan.operation,
            {change.entry.family for change in changes},
            detail=plan.detail,
            manifest=manifest,
            undoable=plan.keeps_copy and not plan.undoes,
            group=plan.group,
        )
        return self._write_changes(record, changes)

    def amend(self, record: Record, done: Sequence[Change], undoes: Sequence[str]) -> None:
        """Replace what was planned by what was done. An undo counts only from here, so a killed one runs again."""
        if done or undoes:
            self._write_changes(record._replace(undoes=undoes), done)
        else:
            delete(self.record_path(record))

    def _write_changes(self, record: Record, changes: Sequence[Change]) -> Record:
        record = record._replace(
            added=sum(old is None for old, _, _ in changes),
            replaced=sum(bool(old and new) for old, new, _ in changes),
            removed=sum(new is None for _, new, _ in changes),
        )
        steps = (Step(c.entry.id, c.old and c.old.digest, c.new and c.new.digest) for c in changes)
        return self.write(record, steps if record.undoable else ())

    def packs(self) -> list[Bundle]:
        return [Bundle(path, local=True) for path in self.files("packs")]

    def stored_digests(self) -> set[str]:
        digests: set[str] = set()
        for bundle in self.packs():
            with suppress(BadInput, OSError):  # what an unreadable pack held is stored again
                digests.update(bundle.digests())
        return digests

    def keep(
        self,
        state: State,
        entries: Sequence[Entry],
        stored: set[str],
        progress: Progress = no_progress,
        label: str = "Saving",
    ) -> list[Entry]:
        """Pack the contents whose digests are not among `stored`. Returns the entries as they were read."""
        kept: list[Entry] = []

        def pack_lacking(batch: Batch) -> bytes | None:
            # Each worker adds to its own copy of `stored`, so at worst they all pack a content once.
            lacking = {pair[0].digest or "": pair for pair in batch if pair[0].digest not in stored}
            stored.update(lacking)
            return pack(list(lacking.values())) if lacking else None

        def parts() -> Iterator[bytes]:
            packed = state.in_batches(pack_lacking, packing_order(entries))
            for read, part in by_entry(progress, packed, label, len(entries)):
                kept.extend(read)
                if part:
                    yield part

        arrow.load("parquet")  # once, for all workers
        rest = parts()
        if first := next(rest, None):
            self._prepare("packs")
            with replacing(self.path("packs", f"{unique_name()}.parquet")) as temporary:
                write_packed(temporary, chain([first], rest))
        return kept

    def write_manifest(self, entries: Sequence[Entry]) -> str:
        manifest = listing(sorted(entries, key=lambda entry: entry.id), local=True)
        # Named by its content, so that the snapshots of an unchanged cache share it.
        name = f"{hashlib.sha256(manifest).hexdigest()[:32]}.parquet"
        self._prepare("manifests")
        path = self.path("manifests", name)
        if not os.path.exists(path) or read_file(path) != manifest:
            replace_file(path, manifest)
        return name

    def state(self, *records: Record) -> Saved:
        return Saved(
            self, [record.manifest for record in records if record.manifest], records[0].name or "history"
        )


class Saved(State):
    """The entries of some manifests, with their contents in the packs."""

    def __init__(self, history: History, manifests: Sequence[str], name: str) -> None:
        self.name, self._history = name, history
        self._manifests = [Bundle(history.path("manifests", each), local=True) for each in manifests]

    def entries(self) -> list[Entry]:
        return [entry for manifest in self._manifests for entry in manifest.entries()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        wanted, problem = by_digest(entries), None
        for _ in range(2):  # pruning history may have moved contents to a new pack meanwhile
            for bundle in self._history.packs() if wanted else ():
                try:
                    yield from bundle.take(wanted)
                except FileNotFoundError:
                    continue
                except BadInput as error:
                    problem = problem or error
        if wanted:
            cause = (
                str(problem).partition(";")[0]
                if problem
                else f"a pack is missing from {self._history.directory}"
            )
            raise BadInput(f"history lacks the contents of {len(wanted)} entries of {self.name}: {cause}")
