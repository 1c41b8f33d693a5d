"""The result of listing one cache: its entries, and whatever else lies there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from cachectl.cache import Cache
from cachectl.entry import Entry
from cachectl.units import count

STRAYS = "strays"  # in the cache's shared directory: what removed entries held beside their own files


class Scan:
    """All but `entries` and `notes` hold paths."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.leftovers: list[str] = []  # unfinished writes and empty key directories
        self.trash: list[str] = []  # removed by cachectl, which was stopped before deleting them
        self.unknown: list[str] = []
        self.notes: list[str] = []
        self.unlisted: dict[str, str] = {}  # the unknown paths that a framework may load, with the reason
        self.unreadable: dict[str, str] = {}  # with the cause
        self.strays: list[str] = []  # inside an entry's directory, but no part of the entry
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
        if self.unlisted and not cache.is_input:  # a source names what it passes over by itself
            path, reason = min(self.unlisted.items())
            self.notes.append(
                f"{path} {reason}{_and_more(len(self.unlisted))}; {cache.family} may still load what is there, "
                "but cachectl does not check, copy or remove it"
            )
        if self.strays and not cache.is_input:
            self.notes.append(
                f"{min(self.strays)} is no part of its entry{_and_more(len(self.strays))}; it is not copied, "
                f"and waits in {cache.shared(STRAYS)} while the entry is removed"
            )


def _and_more(number: int) -> str:
    return f" (and {count(number - 1, 'more item')})" if number > 1 else ""
