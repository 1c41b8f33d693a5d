"""What a scan remembers from the previous one. `store/index.py` keeps it on disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import compress
from operator import attrgetter, eq
from typing import Any

from cachectl.entry import Entry

# A file that changed this recently could change again within the same timestamp tick, so it is not memoised.
SETTLE_NS = 2_000_000_000
# Signatures and entries by path. A file has one signature for all its entries; a directory has one per entry.
Known = dict[str, tuple[Any, list[Entry]]]


class Memo:
    """Entries from the previous scan, valid while the signature of their directory or file is unchanged."""

    def __init__(self, load: Callable[[], Known] = dict) -> None:
        self.previous = lru_cache(load)  # loaded lazily, so that workers can start on the files first
        self.current: Known = {}
        self.learned = 0
        self._settled_before = time.time_ns() - SETTLE_NS

    def recall(self, path: str, signature: tuple[int, ...]) -> list[Entry] | None:
        known = self.previous().get(path)
        if known is None or known[0] != signature:
            return None
        self.current[path] = known
        return known[1]

    def keep(self, path: str, signature: tuple[int, ...], entries: list[Entry]) -> None:
        """`signature` starts with the change time in nanoseconds."""
        if signature[0] < self._settled_before:
            self.current[path] = (signature, entries)
            self.learned += len(entries)

    def recall_children(self, directory: str, signatures: Mapping[str, int]) -> list[Entry]:
        """The memoised entries whose signatures, by key, are unchanged.

        No Python code runs per entry, because the speed of `status` depends on this method.
        """
        before, entries = self.previous().get(directory, ([], []))
        same = list(map(eq, before, map(signatures.get, map(attrgetter("key"), entries))))
        self.current[directory] = (list(compress(before, same)), list(compress(entries, same)))
        return self.current[directory][1].copy()

    def keep_child(self, directory: str, signature: int, entry: Entry) -> None:
        """The low 64 bits of `signature` are the change time in nanoseconds."""
        if signature % 2**64 < self._settled_before:
            signatures, entries = self.current[directory]
            signatures.append(signature)
            entries.append(entry)
            self.learned += 1
