"""An archive's links. None is ever made as a symbolic link, so nothing unpacked can lead outside.

A link is resolved among the archive's own names, and what it leads to gets a second name by a hard link.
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
        if posixpath.normpath(target) != name:  # tar stores a file that it was given twice in that way
            self._targets[name] = target
            with suppress(OSError):  # of two members with one name, the later counts
                os.unlink(self._path(name))

    def second_names(self) -> Iterator[tuple[str, str]]:
        """Pairs of an unpacked file and a new name for it. Make each before asking for the next."""
        resolved = {n: self._resolve(n) for n in self._targets if not os.path.exists(self._path(n))}
        directories = {}
        for name, target in resolved.items():
            if target is None:
                self.lost.append(name)
            elif os.path.isfile(self._path(target)):
                yield target, name
            elif target and not name.startswith(f"{target}/"):  # a link to its own parent adds nothing
                directories[name] = target
        # All are listed before any is filled, or links to each other's parents would multiply.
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
