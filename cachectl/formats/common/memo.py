"""What a scan remembers from the previous one. `store/index.py` keeps it on disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import compress
from operator import attrgetter, eq
from typing import Any

from cachectl.entry import Entry

# Something changed this recently could change again without its timestamp moving.
SETTLE_NS = 2_000_000_000
# Under a file's path, one signature for all its entries. Under a directory's, one for each.
Known = dict[str, tuple[Any, list[Entry]]]


class Memo:
    """Entries from the previous scan, valid while their directory or file looks the same."""

    def __init__(self, load: Callable[[], Known] = dict) -> None:
        self.previous = lru_cache(load)  # put off, so that workers can begin to look at the files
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
        """The entries whose signatures, by key, are as before. No Python runs per entry: this is `status`."""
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
