"""What a scan of directories finds beside entries, and the notes that name it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from cachectl.formats.common.base import Scan
from cachectl.formats.common.links import is_own
from cachectl.locations import Cache
from cachectl.units import count

STRAYS = "strays"  # in the cache's shared directory: what removed entries held beside their own files


class Findings(Scan):
    def __init__(self) -> None:
        super().__init__()
        self.unlisted: dict[str, str] = {}  # of `unknown`, what a framework may load, with the reason
        self.unreadable: dict[str, str] = {}  # entries and directories, with the cause
        self.strays: list[str] = []
        self.links: list[str] = []  # entries, and files of entries, that are symbolic links

    def others(self) -> tuple[Any, ...]:
        """All but the entries, as plain values that a worker process can return."""
        return self.leftovers, self.unknown, self.strays, self.links, self.unlisted, self.unreadable

    def add_others(self, others: Sequence[Any]) -> None:
        for own, more in zip(self.others(), others, strict=True):
            (own.update if isinstance(own, dict) else own.extend)(more)

    def leave_alone(self, path: str, reason: str) -> None:
        self.unknown.append(path)
        self.unlisted[path] = reason

    def add_other(self, path: str) -> None:
        """Something under a name that is no key. Unless it is a plain file, it may hold entries."""
        if os.path.islink(path) and os.path.isdir(path):
            self.leave_alone(path, "is behind a symbolic link that is not followed")
        elif os.path.isdir(path) and not os.path.basename(path).startswith("."):
            self.leave_alone(path, "is in a layout that cachectl does not know")
        else:
            self.unknown.append(path)

    def add_notes(self, cache: Cache) -> None:
        """Every command shows these, so that none seems complete when it is not."""
        self.notes += [f"cannot read {path}: {cause}" for path, cause in self.unreadable.items()]
        if self.unlisted and is_own(cache):  # a source names what it passes over by itself
            path, reason = min(self.unlisted.items())
            self.notes.append(
                f"{path} {reason}{_and_more(len(self.unlisted))}; {cache.family} may still load what is there, "
                "but cachectl does not check, copy or remove it"
            )
        if self.strays and is_own(cache):
            self.notes.append(
                f"{min(self.strays)} is no part of its entry{_and_more(len(self.strays))}; it is not copied, "
                f"and waits in {cache.shared(STRAYS)} while the entry is removed"
            )


def _and_more(number: int) -> str:
    return f" (and {count(number - 1, 'more item')})" if number > 1 else ""
