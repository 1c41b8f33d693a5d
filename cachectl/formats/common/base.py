"""The interface that every format implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from cachectl.cache import Cache
from cachectl.entry import Candidate, Entry, Files
from cachectl.formats.common.changes import Change, ChangeResult, Workspace
from cachectl.formats.common.framework import Framework
from cachectl.formats.common.memo import Memo
from cachectl.formats.common.scan import Scan

_QUICK_SCAN_IDS = 1000


class Format(Framework, ABC):
    """How one family's entries are listed, read, checked and written."""

    has_subdirectories = False  # whether an entry's files may have names such as `sub/kernel.so`

    @abstractmethod
    def scan(self, cache: Cache, memo: Memo) -> Scan:
        """List a cache without writing to it. A bad entry is reported, never raised."""

    @abstractmethod
    def recognises(self, path: str) -> bool:
        """Whether a file or directory is, by its content, a cache of this format."""

    @abstractmethod
    def find(self, cache: Cache, key: str) -> Entry | None:
        """One entry, without listing the cache."""

    @abstractmethod
    def ids(self, cache: Cache) -> Iterator[str]:
        """Every entry's id and perhaps some more, at far less cost than `scan`. Raises if it cannot tell."""

    def is_quick_to_scan(self, cache: Cache) -> bool:
        """Whether a running job can afford to wait for `scan`."""
        return next(islice(self.ids(cache), _QUICK_SCAN_IDS, None), None) is None

    @abstractmethod
    def read(self, cache: Cache, entries: Sequence[Entry], notes: list[str]) -> Iterator[tuple[Entry, Files]]:
        """Contents in portable form, each with its entry described afresh. Vanished entries are left out."""

    @abstractmethod
    def check_key(self, entry: Entry) -> str | None:
        """Why an untrusted entry's key is no place for its kind in this cache, if so."""

    @abstractmethod
    def check_untrusted(self, entry: Entry, files: Files) -> str | None:
        """Why untrusted contents must not be published, if so."""

    @abstractmethod
    def stage(self, cache: Cache, entry: Entry, files: Files, workspace: Workspace) -> Any:
        """Prepare an entry so that `commit` is quick. Nothing may become visible."""

    @abstractmethod
    def commit(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> Iterator[ChangeResult]:
        """Apply changes in order, each whole or not at all, skipping those whose `old` no longer holds."""

    def prepare(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> None:
        """Raise now, before any cache is changed, if `commit` could not work."""
        return None

    def check(self, entry: Entry, files: Files) -> str | None:
        """Damage that only the whole contents show."""
        return None

    def has_checksums(self, files: Files) -> bool:
        return False

    def audit(self, cache: Cache, scan: Scan) -> Iterable[Entry]:
        """Damage that belongs to no listed entry, as entries that can be set aside."""
        return ()

    def stamp(self, entry: Entry) -> str | None:
        """The entry's `stamp` as it is now, or None if only reading it can tell."""
        return None

    def commit_mark(self, names: Collection[str]) -> str | None:
        """The file that must come last, where the framework fills a directory file by file."""
        return None

    def publication(self, path: Any, files: Files) -> str | None:
        """What tells this writing of an entry, staged or in place, from a later one under the same key."""
        return None

    def code(self, entry: Entry, files: Files) -> str | None:
        """What was generated, free of all that a mere rebuild changes. The first line says by what."""
        return None

    def instructions(self, entry: Entry, files: Files) -> str | None:
        """`code`, without all that only names the compiler."""
        code = self.code(entry, files)
        return code and code.partition("\n")[2]

    def candidates(self, entry: Entry, files: Files) -> list[Candidate]:
        return []

    def place(self, cache: Cache, entry: Entry) -> Entry:
        """The entry as it will be known once written to this cache."""
        return entry

    def packing_group(self, entry: Entry) -> int:
        """Entries with the same number are packed side by side, where they compress better together."""
        return 0

    def shared_directory(self, entry: Entry) -> str | None:
        """The directory that is deleted with the last entry in it, if this entry lies in one."""
        return None

    def why_incomplete(self, path: str) -> str | None:
        """Why a directory that `recognises` accepts is only a part of a cache, which cannot be imported."""
        return None

    def blocking_directory(self, cache: Cache, key: str) -> str | None:
        """An empty directory at this key that would make the framework fail."""
        return None

    def damaged_container(self, cache: Cache, key: str) -> Entry | None:
        """The entry that stands for the unreadable file which this key would lie in."""
        return None
