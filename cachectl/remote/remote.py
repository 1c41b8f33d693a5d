"""`Remote`: a shared directory or bucket, read as a `State`. `docs/remotes.md` describes its files.

Each push adds one pack, and then the manifest that lists it, under a unique name. No file ever changes, so
writers need no lock, and readers agree on each entry's version from the manifests alone.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

from cachectl.addresses import REMOTE_MARKER, remote_versions
from cachectl.bundle import arrow
from cachectl.bundle.reader import Bundle, by_digest
from cachectl.bundle.writer import listing, pack, packing_order, write_packed
from cachectl.entry import Entry, Files
from cachectl.errors import BadInput, NewerFormat, NotFound, UsageError
from cachectl.filesystem import unique_name, write_file
from cachectl.grouping import grouped
from cachectl.machine.elf import Needs, needs_from_json, needs_of
from cachectl.remote.storage import Storage
from cachectl.scratch import scratch_directory
from cachectl.state import Batch, Notify, Progress, State, by_entry, code_digest
from cachectl.store.conflicts import Slot, Version, best_versions, rank, slot_per_gpu
from cachectl.store.content_check import ContentCheck

VERSION = 1
_MANIFESTS, _PACKS = "manifests", "packs"
_PARALLEL_READS = 16
_REPAIR_ADVICE = "if that lasts, delete that file and push its entries again"


class Remote(State):
    def __init__(self, storage: Storage, notify: Notify, *, may_be_new: bool = False) -> None:
        self.name, self._storage, self._notify = storage.name, storage, notify
        self._unreadable: list[tuple[str, str]] = []
        self._unknown: list[Entry] = []
        # Each entry's library requirements, by push and id. Manifests record them, so that an entry whose
        # library cannot load here is not downloaded.
        self._needs: dict[tuple[str, str], Any] = {}
        self._unlisted: list[str] = []  # packs without a manifest, and unrelated files
        names = storage.sizes().keys()
        versions = remote_versions(names)
        if newer := sorted(versions - {VERSION}):
            raise BadInput(
                f"{self.name} has remote format {newer[-1]}, and this release reads {VERSION}; upgrade cachectl"
            )
        self._is_new = not versions
        if self._is_new and not may_be_new:
            raise NotFound(
                f"{self.name} is no remote; check the address and your access, or `cachectl push` to it first"
            )
        if self._is_new and any(n not in (_MANIFESTS, _PACKS, "lost+found") and n[0] != "." for n in names):
            raise UsageError(f"{self.name} holds other files and is no remote; push to a new directory in it")

    @classmethod
    def at(cls, url: str | os.PathLike[str], notify: Notify, *, may_be_new: bool = False) -> Remote:
        storage = Storage(os.fspath(url))
        if storage.is_single_file():
            raise UsageError(
                f"{storage.name} is a file, and a remote is a directory; see `export` and `seed`"
            )
        remote = cls(storage, notify, may_be_new=may_be_new)
        if not may_be_new:
            remote.require_readable()
        return remote

    def require_readable(self) -> None:
        """Raise if the remote has files but no readable push, so that it is not mistaken for empty."""
        if not (self._current or self._unknown) and (self._unreadable or self._unlisted):
            cause = (
                min(self._unreadable)[1]
                if self._unreadable
                else f"no manifest lists {min(self._unlisted)}; push again"
            )
            raise NotFound(f"nothing in {self.name} can be read: {cause}")

    def entries(self) -> list[Entry]:
        return [version.entry for version in self._current.values()]

    def of_unknown_kinds(self) -> list[Entry]:
        self.entries()
        return list({(entry.id, entry.gpu): entry for entry in self._unknown}.values())

    def unreadable_parts(self) -> list[tuple[str, str]]:
        return self._unreadable

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        for pack_name, own in grouped(
            entries, lambda entry: self._current[slot_per_gpu(entry)].origin
        ).items():
            name, wanted = f"{_PACKS}/{pack_name}", by_digest(own)
            try:
                yield from Bundle(f"{self.name}/{name}", opener=partial(self._storage.open, name)).take(
                    wanted
                )
            except BadInput as error:
                raise BadInput(_with_advice(error)) from None
            if wanted:
                raise BadInput(f"{self.name}/{name} lacks entries that its manifest lists; {_REPAIR_ADVICE}")

    def needs(self, entry: Entry) -> list[Needs]:
        return needs_from_json(self._needs[self._current[slot_per_gpu(entry)].origin, entry.id])

    @cached_property
    def _current(self) -> dict[Slot, Version]:
        # List manifests before packs. A push writes its pack first, so every listed manifest's pack is listed
        # too.
        files = [name for name, size in self._storage.sizes(_MANIFESTS).items() if size is not None]
        manifests, packs = set(filter(_is_manifest_name, files)), self._storage.sizes(_PACKS)
        self._unlisted = [name for name in (*files, *packs) if name not in manifests and name[0] != "."]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            listed = pool.map(lambda name: self._listed_in(name, name in packs), sorted(manifests))
            versions = [version for manifest in listed for version in manifest]
        for _, problem in sorted(self._unreadable):
            self._notify(f"left out: {problem}")
        return best_versions(versions)

    def _listed_in(self, name: str, has_pack: bool) -> list[Version]:
        """The versions that one manifest lists.

        A damaged push is skipped, so that it cannot break every machine's pull. Its entries count as missing,
        so the next push uploads them again.
        """
        path = f"{self.name}/{_MANIFESTS}/{name}"
        problem = f"{path} has lost its pack; {_REPAIR_ADVICE}"
        # NFS may serve a stale listing, so check the file itself. A bucket's listing is current, and a bucket
        # may deny a request for a missing file.
        if has_pack or (self._storage.is_local and self._storage.is_file(f"{_PACKS}/{name}")):
            data = self._storage.read(f"{_MANIFESTS}/{name}")
            try:
                manifest = Bundle(path, opener=partial(arrow.load().BufferReader, data))
                entries = manifest.entries()
                self._unknown.extend(manifest.of_unknown_kinds())
                pack_path = f"{self.name}/{_PACKS}/{name}"
                return [self._version(entry._replace(path=pack_path), name) for entry in entries]
            except BadInput as error:
                problem = _with_advice(error)
        self._unreadable.append((path, problem))
        return []

    def _version(self, entry: Entry, push: str) -> Version:
        facts = dict(entry.facts or {})
        revision, self._needs[push, entry.id] = facts.pop("revision", 0), facts.pop("needs", ())
        return Version(
            entry._replace(facts=facts or None), push, revision if isinstance(revision, int) else 0
        )

    def publish(
        self, state: State, entries: Sequence[Entry], is_sound: ContentCheck, progress: Progress
    ) -> tuple[list[Entry], list[Entry]]:
        """Upload entries, superseding the versions listed so far.

        Returns the sent and the damaged entries.
        """
        listed: list[Entry] = []
        damaged: list[Entry] = []

        def parts() -> Iterator[bytes]:
            packed = state.in_batches(partial(_pack_sound, is_sound), packing_order(entries))
            for read, (part, learnt) in by_entry(progress, packed, "Packing", len(entries)):
                listed.extend(self._as_listed(read[at], *learnt[at]) for at in learnt)
                damaged.extend(entry for at, entry in enumerate(read) if at not in learnt)
                yield part

        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{unique_name()}.parquet"
        with scratch_directory() as directory:
            pack_path, manifest = os.path.join(directory, "pack"), os.path.join(directory, "manifest")
            write_packed(pack_path, parts())
            write_file(manifest, listing(listed))
            if self._is_new:
                self._storage.publish(f"{REMOTE_MARKER}{VERSION}", os.devnull)
            if listed:
                self._storage.publish(f"{_PACKS}/{name}", pack_path)
                self._storage.publish(f"{_MANIFESTS}/{name}", manifest)
        return listed, damaged

    def _as_listed(self, entry: Entry, code: str, needs: list[Needs]) -> Entry:
        old = self._current.get(slot_per_gpu(entry))
        # Increase the revision only if the new version would not win by rank. Otherwise it would also beat a
        # still better version from a concurrent push.
        revision = old and old.revision + (rank(entry) >= rank(old.entry))
        extra = {"revision": revision, "needs": needs}
        facts = (entry.facts or {}) | {name: value for name, value in extra.items() if value}
        return entry._replace(code=code, facts=facts or None)


def _pack_sound(is_sound: ContentCheck, batch: Batch) -> tuple[bytes, dict[int, tuple[str, list[Needs]]]]:
    """The packed batch, and each packed entry's code digest and library needs, by its index in the batch."""
    sound = {at: pair for at, pair in enumerate(batch) if is_sound(*pair)}
    learnt = {at: (code_digest(entry, files), needs_of(files)) for at, (entry, files) in sound.items()}
    return pack(list(sound.values())), learnt


def _with_advice(error: BadInput) -> str:
    """A newer release's file is not damaged, and nobody should be told to delete it."""
    return str(error) if isinstance(error, NewerFormat) else f"{error.cause}; {_REPAIR_ADVICE}"


def _is_manifest_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w-]*\.parquet", name) is not None
