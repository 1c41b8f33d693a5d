"""Making directory entries appear and disappear whole, beside frameworks that take no locks."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from cachectl.entry import Entry, Files
from cachectl.filesystem import (
    delete,
    exchange,
    make_directories,
    make_directory,
    retrying,
    unique_name,
    write_file,
)
from cachectl.formats.base import CHANGED, TRASH_PREFIX, Change, Result, Scan, Workspace
from cachectl.locations import Cache

if TYPE_CHECKING:
    from cachectl.formats.directories import DirectoryFormat

QUIET_NS = 2_000_000_000
_OCCUPIED = "something unknown lies in its place"


class _Skip(Exception):
    pass


def stage(files: Files, workspace: Workspace) -> str:
    directory = f"{workspace.staging}/{unique_name()}"
    make_directory(directory, workspace.access)
    for name, file in files.items():
        write_file(f"{directory}/{name}", file.data, file.mode, workspace.access)
    return directory


class Publisher:
    def __init__(self, adapter: DirectoryFormat, cache: Cache) -> None:
        self._adapter, self._cache = adapter, cache
        self._safe_parents = {cache.path}
        self._last_written: dict[str, int | None] = {}

    def commit(self, changes: Sequence[Change]) -> Iterator[Result]:
        self._let_writers_finish(
            [old for old, _, _ in changes if old and self._adapter.is_filled_in_place(old)]
        )
        for change in changes:
            try:
                self._apply(change)
            except _Skip as skip:
                yield Result(change, skipped=str(skip))
            except OSError as error:
                yield Result(change, error=error)
            else:
                yield Result(change)

    def _let_writers_finish(self, entries: list[Entry]) -> None:
        """A compiler may still be filling a directory that has just changed, even over a whole entry.

        Taking it away would fail that job, so it has to stay quiet for a moment, or else it stays.
        """
        self._last_written = {entry.path: _modified(entry.path) for entry in entries}
        newest = max(filter(None, self._last_written.values()), default=0)
        time.sleep(min(max(0, newest + QUIET_NS - time.time_ns()), QUIET_NS) / 1e9)

    def _apply(self, change: Change) -> None:
        old, new, staged = change
        key = change.entry.key
        path, loose = os.path.join(self._cache.path, key), self._adapter.loose_files(key)
        self._require_inside(os.path.dirname(path))
        if old:
            self._require_removable(old, os.path.dirname(path) if loose else path)
        if loose:
            self._apply_loose(change, os.path.dirname(path), loose)
        elif new is None:
            delete(_rename_to_trash(path))
        elif old is None:
            self._add(key, staged, path)
        elif old.digest == new.digest and old.state == "ok":  # only its absolute paths change
            self._fill(staged, path)
        elif not exchange(staged, path):  # after an exchange, the old entry goes with the staging directory
            self._replace_in_two_steps(staged, path)

    def _require_inside(self, directory: str) -> None:
        if directory in self._safe_parents:
            return
        self._require_inside(os.path.dirname(directory))
        if os.path.islink(directory):
            raise OSError(errno.ELOOP, "a symbolic link leads out of the cache", directory)
        self._safe_parents.add(directory)

    def _require_removable(self, old: Entry, directory: str) -> None:
        if old.stamp and self._adapter.stamp(old) != old.stamp:
            raise _Skip(CHANGED)
        if old.path in self._last_written and _modified(old.path) != self._last_written[old.path]:
            raise _Skip(CHANGED)
        # Renaming someone else's directory could succeed, and leave files that nobody here can delete.
        if not os.access(directory, os.W_OK | os.X_OK, effective_ids=True):
            if not os.path.lexists(directory):
                raise _Skip(CHANGED)
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), directory)

    def _add(self, key: str, staged: str, path: str) -> None:
        try:
            try:
                _rename(staged, path)  # this also takes the place of an empty directory
            except FileNotFoundError:
                make_directories(os.path.dirname(path))
                _rename(staged, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise
            there = Scan()
            self._adapter.examine(self._cache, key, there)
            if there.entries or there.unknown or there.notes:
                raise _Skip(CHANGED if there.entries else _OCCUPIED) from None
            self._fill(staged, path)

    def _fill(self, staged: str, path: str) -> None:
        """Publish file by file into a directory that a compiler may be writing to, as Triton itself does."""
        names = os.listdir(staged)
        last = self._adapter.commit_mark(names)
        # While this is there, a directory without its commit mark counts as unfinished, not as damaged.
        scratch = f"{path}/tmp.pid_{os.getpid()}_{unique_name()}"
        _rename(staged, scratch)
        for name in sorted(names, key=lambda name: name == last):
            _rename(f"{scratch}/{name}", f"{path}/{name}")
        os.rmdir(scratch)

    def _replace_in_two_steps(self, staged: str, path: str) -> None:
        trash = _rename_to_trash(path)
        try:
            _rename(staged, path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                _rename(trash, path)
                raise
            delete(trash)
            raise _Skip(CHANGED) from None
        delete(trash)

    def _apply_loose(self, change: Change, directory: str, names: list[str]) -> None:
        """The first name is the entry; its companions come before it and go after it."""
        paths = [os.path.join(directory, name) for name in names]
        if change.old is None and os.path.lexists(paths[0]):
            raise _Skip(CHANGED)
        if change.old and (change.new is None or len(names) > 1):
            for path in paths:
                delete(path)
        if change.new:
            make_directories(directory)
            for name in reversed(names):
                if os.path.exists(source := os.path.join(change.staged, name)):
                    _rename(source, os.path.join(directory, name))
        elif len(names) == 1:
            with suppress(OSError):  # the directory of the last Triton module
                os.rmdir(directory)


def _modified(path: str) -> int | None:
    with suppress(OSError):
        return os.lstat(path).st_mtime_ns
    return None


def _rename(source: str, target: str) -> None:
    retrying(lambda: os.rename(source, target), os.path.dirname(target))


def _rename_to_trash(path: str) -> str:
    trash = os.path.join(os.path.dirname(path), TRASH_PREFIX + unique_name())
    try:
        retrying(lambda: os.rename(path, trash), path)
    except FileNotFoundError:
        raise _Skip(CHANGED) from None
    return trash
