"""The interface that every format implements, and the answers that follow from its declared layouts."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from cachectl.formats.base import binaries
from cachectl.formats.base.folder import declared_files, first_file
from cachectl.formats.base.scan import Scan
from cachectl.formats.spec import Framework, Layout
from cachectl.machine.elf import CPUS
from cachectl.model.arguments import arguments_by_key
from cachectl.model.cache import Cache
from cachectl.model.entry import Candidate, Entry, Files, entry_id, exact_digest
from cachectl.util.filesystem import list_directory, parents_of

if TYPE_CHECKING:
    from cachectl.formats.base.memo import Memo

CHANGED = "changed meanwhile"
_QUICK_SCAN_IDS = 1000
NO_LAYOUT = Layout("")  # of a row, a record, or an entry whose key is not valid


class Unreadable(Exception):
    """A database or a file of records that is damaged as a whole."""


class BeyondLimit(Unreadable):
    """A file that exceeds a size or nesting limit. It may be intact, so it is never set aside."""


class Foreign(Exception):
    """A file that has this format's suffix, but belongs to another program."""


class Change(NamedTuple):
    old: Entry | None  # the existing entry, as read for its undo copy; None if there is none
    new: Entry | None  # None for a removal
    staged: Any = None  # what `Format.stage` returned for `new`

    @property
    def entry(self) -> Entry:
        entry = self.new or self.old
        assert entry is not None
        return entry

    def expects(self, present: Files | None) -> bool:
        """Whether the cache still holds what the change was planned for. None means that it holds nothing there."""
        if self.old is None or present is None:
            return self.old is None and present is None
        return self.old.digest in (None, exact_digest(present))


class ChangeResult(NamedTuple):
    change: Change
    skipped: str | None = None
    error: OSError | None = None


class Workspace(NamedTuple):
    staging: str | None  # a private directory on the cache's filesystem; None if nothing is added
    access: int  # see `filesystem.shared_access`
    timeout: float


class Format(ABC):
    """How one family's entries are listed, read, checked and written."""

    def __init__(self, spec: Framework) -> None:
        self.spec, self.family = spec, spec.family
        self._layouts = [(kind.name, layout) for kind in spec.kinds for layout in kind.layouts]
        patterns = (pattern for _, layout in self._layouts for pattern in (layout.at, layout.built_in or ""))
        self._containers = {parent for pattern in patterns for parent in parents_of(pattern)}
        # Whether an entry's files may have names such as `sub/kernel.so`.
        self.has_subdirectories = any(layout.has_subdirectories for _, layout in self._layouts)
        self.kinds_at = lru_cache(maxsize=4)(self._kinds_at)  # each step of reading an entry asks again

    @abstractmethod
    def scan(self, cache: Cache, memo: Memo) -> Scan:
        """List a cache without writing to it. A bad entry is reported in the result, and does not raise."""

    @abstractmethod
    def recognises(self, path: str) -> bool:
        """Whether a file or directory is, by its content, a cache of this format."""

    @abstractmethod
    def find(self, cache: Cache, key: str) -> Entry | None:
        """One entry, without listing the cache."""

    @abstractmethod
    def ids(self, cache: Cache) -> Iterator[str]:
        """The ids of all entries, and possibly extra ids, far more cheaply than `scan`.

        Raises if the cache cannot be listed.
        """

    def is_quick_to_scan(self, cache: Cache) -> bool:
        """Whether a running job can afford to wait for `scan`."""
        return next(islice(self.ids(cache), _QUICK_SCAN_IDS, None), None) is None

    @abstractmethod
    def read(self, cache: Cache, entries: Sequence[Entry], notes: list[str]) -> Iterator[tuple[Entry, Files]]:
        """Each entry, described again from disk, and its portable contents. Vanished entries are left out."""

    @abstractmethod
    def check_key(self, entry: Entry) -> str | None:
        """Why an untrusted entry's key is not a valid location for its kind, or None if it is valid."""

    @abstractmethod
    def check_untrusted(self, entry: Entry, files: Files) -> str | None:
        """Why untrusted contents must not be written to a cache, or None if they may be."""

    @abstractmethod
    def commit(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> Iterator[ChangeResult]:
        """Apply changes in order, each fully or not at all.

        Skip one if the cache no longer matches its `old`.
        """

    # What follows from the layouts. Rows and records have none.

    def _kinds_at(self, key: str) -> Mapping[str, Layout]:
        """The kinds of entry that can be stored at this relative path, with their layouts."""
        return {kind: layout for kind, layout in self._layouts if layout.match(key)}

    def is_container(self, relative: str) -> bool:
        """Whether entries are stored or built below this path."""
        return any(pattern.fullmatch(relative) for pattern in self._container_patterns)

    @cached_property
    def _container_patterns(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern, re.ASCII) for pattern in self._containers]

    def layout_of(self, entry: Entry) -> Layout:
        return self.kinds_at(entry.key).get(entry.kind, NO_LAYOUT)

    def cpu_of(self, entry: Entry) -> str | None:
        """The CPU architecture that the entry was built for, if its key names one."""
        cpu = self.layout_of(entry).named_parts(entry.key).get("cpu")
        return cpu if cpu in CPUS.values() else None

    def shared_directory(self, entry: Entry) -> str | None:
        """The directory that this entry shares with others, if any. It is deleted with the last of them."""
        is_inside_a_key = self.layout_of(entry).is_file and self.kinds_at(os.path.dirname(entry.key))
        return os.path.dirname(entry.path) if is_inside_a_key else None

    def written_last(self, entry: Entry, names: Collection[str]) -> str | None:
        """The file that must be written last, if the framework fills a directory file by file."""
        return first_file(self.layout_of(entry).written_last, names)

    def device_binary(self, entry: Entry, files: Files) -> bytes | None:
        """The file that holds the entry's GPU code, perhaps inside a library."""
        name = first_file(self.layout_of(entry).binary, files)
        return files[name].data if name else None

    def code(self, entry: Entry, files: Files) -> str | None:
        """The generated code, without the parts that vary between rebuilds. Line 1 names the compiler."""
        layout = self.layout_of(entry)
        if not (source := first_file(layout.source, files)):
            return None
        # Not `entry.producer`, which a hook may have recorded: the code must be the same without hooks.
        version = layout.named_parts(entry.key).get("version")
        compiler = binaries.cuda_compiler(self.device_binary(entry, files) or b"")
        header = f"// {self.family} {version}, {entry.arch}, nvcc {compiler}\n"
        return header + files[source].data.decode(errors="replace")

    def check(self, entry: Entry, files: Files) -> str | None:
        """Describe any damage that can be found only by reading the full contents."""
        layout = self.layout_of(entry)
        source, binary = first_file(layout.source, files), first_file(layout.binary, files)
        return binaries.check_structure(files, declared_files(layout, files), source=source, binary=binary)

    def blocking_directory(self, cache: Cache, key: str) -> str | None:
        """The path of an empty directory at this key, if one exists and would make the framework fail."""
        path = os.path.join(cache.path, key)
        would_fail = any(layout.fails_if_empty for layout in self.kinds_at(key).values())
        return path if would_fail and os.path.isdir(path) and not list_directory(path) else None

    def audit(self, cache: Cache, scan: Scan) -> Iterable[Entry]:
        """Damage that belongs to no listed entry, described as entries that a repair can set aside."""
        for path in scan.leftovers:
            key = os.path.relpath(path, cache.path)
            for kind, layout in self.kinds_at(key).items():
                if layout.fails_if_empty and not layout.is_filled_in_place:  # or it may be about to fill it
                    yield Entry(entry_id(kind, key), kind, key, path, state="incomplete", problem="is empty")

    # What a format may add.

    def stage(self, cache: Cache, entry: Entry, files: Files, workspace: Workspace) -> Any:
        """Prepare an entry so that `commit` is quick. The framework must not see it yet."""
        return files

    def prepare(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> None:
        """Raise now, before any cache is changed, if `commit` could not work."""
        return None

    def has_checksums(self, files: Files) -> bool:
        return False

    def stamp(self, entry: Entry) -> str | None:
        """The entry's current `stamp`, or None if changes can be detected only by reading the entry."""
        return None

    def publication(self, entry: Entry, files: Files, path: str) -> str | None:
        """A value that identifies one write of an entry, staged or in place, and changes on a rewrite."""
        return None

    def instructions(self, entry: Entry, files: Files) -> str | None:
        """Like `code`, but without the parts that only identify the compiler."""
        code = self.code(entry, files)
        return code and code.partition("\n")[2]

    def program_facts(self, entry: Entry, files: Files) -> dict[str, Any]:
        """What the files say about the entry's program, so that one built without hooks can be judged too."""
        return {}

    def may_need_hooks(self, entry: Entry) -> bool:
        """Whether `program_facts` could keep the entry from jobs without hooks, or from this machine."""
        return False

    def without_locations(self, name: str, text: str) -> str:
        """One of an entry's text files, without the file names and line numbers that change with any edit."""
        return text

    def may_serve(self, kernel: Entry, tuning: Entry) -> bool:
        """Whether a kernel of this format can be for the shape of a tuning of the same function."""
        if kernel.arguments is None or tuning.arguments is None:
            return kernel.signature == tuning.signature
        return arguments_by_key(tuning.arguments).items() <= arguments_by_key(kernel.arguments).items()

    def merged(self, entry: Entry, own: Files, other: Files) -> Files:
        """For an entry that gains parts over time: `own`, with the parts that only `other` has."""
        return own

    def parts_of(self, matched: Sequence[Entry], entries: Sequence[Entry]) -> list[Entry]:
        """The entries, of any family, that `invalidate` removes with the matched ones though no link is shared."""
        return []

    def holders_of(self, removed: Sequence[Entry], entries: Sequence[Entry]) -> list[Entry]:
        """This format's entries that hold a copy of a removed one, of any family, and would bring it back."""
        return []

    def candidates(self, entry: Entry, files: Files) -> list[Candidate]:
        return []

    def dynamic_shared_bytes(self, entry: Entry, files: Files, symbol: str) -> int | None:
        """The shared memory that a launch of this kernel adds to what its binary reserves. None if unknown."""
        return None

    def place(self, cache: Cache, entry: Entry) -> Entry:
        """The entry with the key and id that it will have once it is written to this cache."""
        return entry

    def packing_group(self, entry: Entry) -> int:
        """Entries with the same number are packed next to each other, to compress better."""
        return 0

    def why_incomplete(self, path: str) -> str | None:
        """Why a recognised directory is only a fragment of a cache, and so cannot be imported."""
        return None

    def is_unlisted(self, cache: Cache, key: str) -> bool:
        """Whether the framework may load something from this key that `find` does not return."""
        return False

    def damaged_container(self, cache: Cache, key: str) -> Entry | None:
        """If the file that would hold this key is unreadable, the damaged entry that represents that file."""
        return None

    def import_notes(self, cache: Cache, written: Sequence[Entry], kinds: Collection[str]) -> list[str]:
        """Notes on what the user must still do before the framework uses imported entries.

        `kinds` are the kinds that the import wrote or found already present.
        """
        return []

    def why_immovable(self, entry: Entry) -> str | None:
        """Why a copy of the entry would fail in any other cache."""
        return None

    def why_unfit(self, entry: Entry) -> str | None:
        """Why the entry cannot run on this machine, for a reason that only this framework has."""
        return None

    def why_wrong_here(self, entry: Entry) -> str | None:
        """Why the entry would load on this machine, and compute something else. It has its `program_facts`."""
        return None

    def operators(self, entry: Entry) -> Collection[str]:
        """The custom operators that the entry calls, as `namespace::name`."""
        return ()

    def target_of(self, entry: Entry) -> str | None:
        """The GPU or architecture that the entry's files name, spelt as in the fact `target`."""
        return entry.arch and entry.arch.removesuffix("a")
