"""The files of one directory entry, read through one descriptor so that a rename cannot mix two entries."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Collection

from cachectl.entry import File

# Triton's writes in progress, and Python's byte code of a generated launcher.
_SCRATCH = ("tmp.pid_", "__pycache__", ".nfs")


class Folder:
    def __init__(self, path: str, only: Collection[str] | None = None) -> None:
        """Open a directory, or with `only`, just those files in it."""
        self.path = path
        self.stats: dict[str, os.stat_result] = {}
        self.scratch: list[str] = []
        self.links: list[str] = []
        self.foreign: list[str] = []
        self._loaded: dict[str, bytes] = {}
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            self._sort(os.listdir(self._descriptor) if only is None else only, listed=only is None)
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def _sort(self, names: Collection[str], listed: bool) -> None:
        for name in names:
            if name.startswith(_SCRATCH):
                self.scratch.append(name)
                continue
            try:
                status = os.lstat(name, dir_fd=self._descriptor)
            except FileNotFoundError:
                if listed:
                    raise
                continue
            if stat.S_ISREG(status.st_mode) and name.isprintable():
                self.stats[name] = status
            else:
                (self.links if stat.S_ISLNK(status.st_mode) else self.foreign).append(name)

    def read(self, name: str, limit: int | None = None) -> bytes:
        """A file's bytes, or with `limit` at least that many of its first bytes."""
        if name in self._loaded:
            return self._loaded[name]
        size = self.stats[name].st_size
        wanted = size if limit is None else min(size, limit)
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._descriptor)
        try:
            data = os.read(descriptor, wanted)
            while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
                data += more
        finally:
            os.close(descriptor)
        if wanted == size:
            self._loaded[name] = data
        return data

    def contents(self) -> dict[str, File]:
        return {
            name: File.of(self.read(name), 0o755 if status.st_mode & 0o100 else 0o644)
            for name, status in sorted(self.stats.items())
        }

    def stamp(self) -> str:
        """The newest change time, then a sum that moves when any file is written or replaced."""
        newest = total = 0
        for status in self.stats.values():
            newest = max(newest, status.st_ctime_ns)
            total += status.st_ctime_ns + status.st_mtime_ns + status.st_ino + status.st_size
        return f"{newest}:{total:x}"

    def require_in_place(self) -> None:
        """Raise a passing error if the directory was renamed away while it was read."""
        if os.lstat(self.path).st_ino != os.fstat(self._descriptor).st_ino:
            raise OSError(errno.ESTALE, "replaced while it was read", self.path)
