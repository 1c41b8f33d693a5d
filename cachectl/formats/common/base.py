"""What every format adapter provides."""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress, islice
from operator import attrgetter, eq
from typing import Any, NamedTuple

from cachectl.entry import Candidate, Entry, Files
from cachectl.json_text import parse_json
from cachectl.locations import Cache

# Starts the `problem` of an entry that looks crafted. A source that holds one is refused whole.
UNSAFE = "unsafe: "
CHANGED = "changed meanwhile"
# A removed entry is first renamed to this beside itself, which needs no free space.
TRASH_PREFIX = ".cachectl-trash-"
# Something changed this recently could change again without its timestamp moving.
SETTLE_NS = 2_000_000_000
_QUICK_SCAN_IDS = 1000


class Scan:
    """What one cache holds. All but `entries` and `notes` are paths."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.leftovers: list[str] = []  # unfinished writes and empty key directories
        self.trash: list[str] = []  # removed by cachectl, which was stopped before deleting them
        self.unknown: list[str] = []
        self.notes: list[str] = []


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


class Change(NamedTuple):
    old: Entry | None  # as it was read for its copy; None if nothing is there
    new: Entry | None  # None for a removal
    staged: Any = None  # what `Format.stage` returned for `new`

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry


class Result(NamedTuple):
    change: Change
    skipped: str | None = None
    error: OSError | None = None


class Workspace(NamedTuple):
    staging: str | None  # a private directory on the cache's filesystem; None if nothing is added
    access: int  # see `filesystem.shared_access`
    timeout: float


class Format(ABC):
    family: str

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
    def commit(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> Iterator[Result]:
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


@lru_cache(maxsize=16)
def parse_json_once(data: bytes) -> Any:
    """For an entry's small files, which describing and checking both read. Do not change the result."""
    return parse_json(data.decode())


def as_text(value: object) -> str | None:
    """A string from a file, fit for every encoder; None for anything else."""
    if not isinstance(value, str):
        return None
    return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()


def join_values(values: Iterable[object]) -> str:
    """A tuning key as short text: `512, 512, 3 x float16`."""
    words = [value.removeprefix("torch.") if isinstance(value, str) else repr(value) for value in values]
    runs: list[tuple[str, int]] = []
    for word in words:
        repeats = runs and runs[-1][0] == word and (word[:1].isalpha() or word[:1] == "*")
        runs.append((word, runs.pop()[1] + 1 if repeats else 1))
    return as_text(", ".join(word if n == 1 else f"{n} x {word}" for word, n in runs)) or ""


def flat_config(config: dict[str, Any]) -> dict[str, Any]:
    """A Triton config as one object: its kwargs, then the launch options that are set."""
    options = {name: value for name, value in config.items() if name != "kwargs" and value is not None}
    return {sys.intern(name): value for name, value in (config.get("kwargs", {}) | options).items()}
