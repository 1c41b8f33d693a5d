"""Reading formats whose entries are directories, or loose files, named by hash."""

from __future__ import annotations

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any

from cachectl import parallel
from cachectl.entry import Entry, File, Files, entry_id
from cachectl.filesystem import describe_error, retrying
from cachectl.formats import publishing
from cachectl.formats.base import TRASH_PREFIX, UNSAFE, Change, Format, Memo, Result, Scan, Workspace
from cachectl.formats.binaries import check_structure
from cachectl.formats.folder import Folder
from cachectl.locations import Cache

_SCANNERS_PER_CORE = 4  # on a cold disk or a network they mostly wait
_STATS_AT_ONCE = 5000  # fewer are not worth a worker


class Flaw(Exception):
    """Raised while describing an entry that a framework could not load."""

    def __init__(self, problem: str, state: str = "damaged") -> None:
        self.problem, self.state = problem, state


def missing(what: str) -> Flaw:
    return Flaw(f"{what} is missing", "incomplete")


class DirectoryFormat(Format):
    @abstractmethod
    def kinds_at(self, key: str) -> Collection[str]:
        """The kinds of entry that may lie at this relative path."""

    @abstractmethod
    def classify(self, key: str, folder: Folder) -> str | None:
        """The kind of entry that these files make up, if any."""

    @abstractmethod
    def describe(self, kind: str, key: str, folder: Folder, fields: dict[str, Any]) -> None:
        """Fill in `Entry` fields, then raise `Flaw` if something is wrong."""

    @abstractmethod
    def loose_files(self, key: str) -> list[str] | None:
        """For an entry that is not a directory: its file, then any companions."""

    @abstractmethod
    def is_filled_in_place(self, entry: Entry) -> bool:
        """Whether the framework writes such an entry file by file, rather than renaming it into place."""

    def examine_other(self, cache: Cache, key: str, folder: Folder, scan: Scan) -> None:
        """Sort a hash-named directory that is no entry."""
        (scan.unknown if folder.stats or folder.links or folder.foreign else scan.leftovers).append(
            folder.path
        )

    def portable(self, entry: Entry, files: dict[str, File]) -> Entry:
        """Take out of `files` whatever depends on where the cache lies."""
        return entry

    def localised(self, entry: Entry, files: Files, path: str) -> Files:
        """The reverse of `portable`, for an entry that will lie at `path`."""
        return files

    @abstractmethod
    def anchor(self, names: Collection[str]) -> str | None:
        """The metadata file, which is written anew whenever the framework rebuilds the entry."""

    def publication(self, path: Any, files: Files) -> str | None:
        name = self.anchor(files) or min(files, default="")
        with suppress(OSError):
            return str(os.stat(path if path.endswith(f"/{name}") else f"{path}/{name}").st_mtime_ns)
        return None

    def scan_keys(self, cache: Cache, prefix: str, memo: Memo, scan: Scan) -> list[str]:
        """Scan the hash-named children of one directory. Returns the names of the others."""
        directory, others = os.path.join(cache.path, prefix), []
        try:
            signatures = retrying(partial(_signatures, directory, prefix, memo.previous), directory)
        except FileNotFoundError:
            return []
        except OSError as error:
            scan.notes.append(f"cannot read {describe_error(error)}")
            return []
        recalled, keys = memo.recall_children(directory, signatures), []
        scan.entries += recalled
        for key in filterfalse(set(map(attrgetter("key"), recalled)).__contains__, signatures):
            name = key.removeprefix(prefix)
            if self.kinds_at(key):
                keys.append(key)
            elif name.startswith(TRASH_PREFIX):
                scan.trash.append(directory + name)
            else:
                others.append(name)
        keys.sort(key=signatures.__getitem__)  # by inode, which spares a disk much seeking
        for entry in self._examine_all(cache, keys, scan):
            # A flawed entry may be mended in place, and a loose one has companions: neither moves the signature.
            if entry.state == "ok" and not self.loose_files(entry.key):
                memo.keep_child(directory, signatures[entry.key], entry)
        return others

    def _examine_all(self, cache: Cache, keys: list[str], scan: Scan) -> Iterator[Entry]:
        """Adds to `scan`, and yields the entries beside which nothing else was found."""
        for rows, *rest in parallel.spread(partial(self._findings, cache), keys, per_core=_SCANNERS_PER_CORE):
            found = list(map(Entry._make, rows))
            scan.entries += found
            if any(rest):
                for own, more in zip((scan.leftovers, scan.unknown, scan.notes), rest, strict=True):
                    own += more
            else:
                yield from found

    def _findings(self, cache: Cache, key: str) -> tuple[Any, ...]:
        scan = Scan()
        self.examine(cache, key, scan)
        return list(map(tuple, scan.entries)), scan.leftovers, scan.unknown, scan.notes

    def examine(self, cache: Cache, key: str, scan: Scan) -> None:
        path = f"{cache.path}/{key}"

        def look() -> None:
            with self._open(path, key) as folder:
                kind = None if folder.foreign else self.classify(key, folder)
                if kind is None and self.loose_files(key):
                    scan.unknown += [path] if folder.links or folder.foreign else []
                elif kind is None:
                    self.examine_other(cache, key, folder, scan)
                else:
                    scan.entries.append(self._entry(kind, key, path, folder))
                    scan.leftovers += [f"{path}/{name}" for name in folder.scratch if name.startswith("tmp.")]

        try:
            retrying(look, path)
        except FileNotFoundError:
            pass
        except OSError as error:
            if os.path.islink(path) or isinstance(error, NotADirectoryError):
                scan.unknown.append(path)
            else:
                scan.notes.append(f"cannot read {path}: {error.strerror}")

    def _open(self, path: str, key: str) -> Folder:
        loose = self.loose_files(key)
        return Folder(os.path.dirname(path), loose) if loose else Folder(path)

    def _entry(self, kind: str, key: str, path: str, folder: Folder, **fields: Any) -> Entry:
        try:
            self.describe(kind, key, folder, fields)
        except Flaw as flaw:
            folder.require_in_place()
            fields.update(state=flaw.state, problem=flaw.problem)
        if folder.links:
            fields.update(state="damaged", problem=f"{UNSAFE}{folder.links[0]!r} is a symbolic link")
        stats = folder.stats.values()
        size = sum([status.st_size for status in stats])
        created = max([status.st_mtime for status in stats], default=None)
        return Entry(
            entry_id(kind, key), kind, key, path, size=size, files=len(stats), created=created, **fields
        )

    def find(self, cache: Cache, key: str) -> Entry | None:
        scan = Scan()
        if self.kinds_at(key):
            self.examine(cache, key, scan)
        return next((entry for entry in scan.entries if entry.key == key), None)

    def read(self, cache: Cache, entries: Sequence[Entry], notes: list[str]) -> Iterator[tuple[Entry, Files]]:
        for entry in entries:
            try:
                found = retrying(partial(self._read, entry), entry.path)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                notes.append(f"cannot read {entry.path}: {error.strerror}")
                continue
            if found:
                yield found

    def _read(self, listed: Entry) -> tuple[Entry, Files] | None:
        with self._open(listed.path, listed.key) as folder:
            still_empty = not listed.files and not folder.stats  # as `audit` reports them
            if folder.foreign or not (still_empty or self.classify(listed.key, folder) == listed.kind):
                return None
            files = folder.contents()
            entry = self._entry(listed.kind, listed.key, listed.path, folder, stamp=folder.stamp())
            return self.portable(entry, files), files

    def stamp(self, entry: Entry) -> str | None:
        with suppress(OSError), retrying(partial(self._open, entry.path, entry.key), entry.path) as folder:
            return folder.stamp()
        return None

    def check(self, entry: Entry, files: Files) -> str | None:
        return check_structure(files)

    def check_key(self, entry: Entry) -> str | None:
        return None if entry.kind in self.kinds_at(entry.key) else f"is no place for a {entry.kind}"

    def check_untrusted(self, entry: Entry, files: Files) -> str | None:
        loose = self.loose_files(entry.key)
        if not files or (loose and not (loose[0] in files and set(files) <= set(loose))):
            return "does not hold the files that its key names"
        return None

    def stage(self, cache: Cache, entry: Entry, files: Files, workspace: Workspace) -> Any:
        path = os.path.join(cache.path, entry.key)
        staged = publishing.stage(self.localised(entry, files, path), workspace)
        if self.is_filled_in_place(entry):  # or it would look as if a compiler had just been at work
            os.utime(staged, (entry.created or 0, entry.created or 0))
        return staged

    def commit(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> Iterator[Result]:
        return publishing.Publisher(self, cache).commit(changes)


def _signatures(directory: str, prefix: str, meanwhile: Callable[[], object]) -> dict[str, int]:
    """By key, a number that moves when a child is replaced or a file appears in it, leaves it or is renamed."""

    def signature(name: str) -> int:
        try:
            status = os.lstat(name, dir_fd=descriptor)
        except OSError:  # a closer look will tell why
            return time.time_ns()
        return (status.st_ino << 64 | status.st_size) << 64 | status.st_ctime_ns

    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        names = os.listdir(descriptor)
        signatures = parallel.spread(signature, names, chunk_size=_STATS_AT_ONCE, meanwhile=meanwhile)
        return dict(zip(map(prefix.__add__, names), signatures, strict=True))
    finally:
        os.close(descriptor)
