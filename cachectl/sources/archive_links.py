"""Unpacking an archive's links without creating symbolic links, which could lead outside the directory.

Each link is resolved among the archive's own members, and becomes a hard link to its target.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress

_MAX_HOPS = 40  # as in Linux


class Links:
    """Names are relative to `directory`, and hold no `.` or `..`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._targets: dict[str, str] = {}  # as the archive states them, relative to its top or absolute
        self.lost: list[str] = []  # links that lead out of the archive, or to nothing

    def add_symbolic(self, name: str, target: str) -> None:
        self.add_hard(name, posixpath.join(posixpath.dirname(name), target))

    def add_hard(self, name: str, target: str) -> None:
        if posixpath.normpath(target) != name:  # tar stores a file added twice as a link to itself
            self._targets[name] = target
            with suppress(OSError):  # if two members have the same name, the later one wins
                os.unlink(self._path(name))

    def second_names(self) -> Iterator[tuple[str, str]]:
        """Pairs of an unpacked file and a hard link to create for it. Create each before taking the next."""
        resolved = {n: self._resolve(n) for n in self._targets if not os.path.exists(self._path(n))}
        directories = {}
        for name, target in resolved.items():
            if target is None:
                self.lost.append(name)
            elif os.path.isfile(self._path(target)):
                yield target, name
            elif target and not name.startswith(f"{target}/"):  # a link to its own parent adds nothing
                directories[name] = target
        # List all target directories before filling any, or links to each other's parents would multiply the
        # files.
        files = {target: self._files_in(target) for target in set(directories.values())}
        for name, target in directories.items():
            yield from ((f"{target}/{file}", f"{name}/{file}") for file in files[target])

    def _resolve(self, name: str) -> str | None:
        reached: list[str] = []
        pending, hops = name.split("/"), 0
        while pending:
            part = pending.pop(0)
            here = "/".join([*reached, part])
            if part == "..":
                if not reached:
                    return None
                reached.pop()
            elif part in ("", "."):
                continue
            elif here in self._targets and not os.path.exists(self._path(here)):
                hops += 1
                if hops > _MAX_HOPS or self._targets[here].startswith("/"):
                    return None
                reached, pending = [], self._targets[here].split("/") + pending
            else:
                reached.append(part)
        return "/".join(reached) if os.path.exists(self._path("/".join(reached))) else None

    def _files_in(self, name: str) -> list[str]:
        top = self._path(name)
        return [os.path.relpath(f"{below}/{file}", top) for below, _, files in os.walk(top) for file in files]

    def _path(self, name: str) -> str:
        return f"{self._directory}/{name}"
