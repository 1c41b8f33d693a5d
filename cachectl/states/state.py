"""`State`: anything that entries can be read from, such as the live caches, a bundle or a snapshot."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from cachectl.formats import FORMATS, KINDS
from cachectl.machine.elf import Needs, needs_of
from cachectl.model.entry import Entry, Files, exact_digest, text_digest
from cachectl.util.units import count, plain

T = TypeVar("T")

# The limits of one batch: what is held in memory at once, and written as one row group of a bundle.
BATCH_BYTES = 16 << 20
BATCH_ENTRIES = 10_000
INSTRUCTIONS = "instructions"  # the fact in which a bundle without contents keeps the second code digest

Batch = list[tuple[Entry, Files]]
Done = tuple[list[Entry], T]  # a batch's entries as they were read, and the result of the work on the batch
Notify = Callable[[str], None]  # shows the user one line
UNKNOWN_KIND = "of a kind that this release does not know"
_KINDS_SHOWN = 5


class Progress(Protocol):
    def __call__(self, items: Iterable[T], label: str, total: int) -> Iterable[T]: ...


def no_progress(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    return items


def by_entry(progress: Progress, batches: Iterable[Done[T]], label: str, total: int) -> Iterable[Done[T]]:
    """Iterate over batches, reporting progress in entries."""
    steps = (None if number else batch for batch in batches for number in range(len(batch[0])))
    return filter(None, progress(steps, label, total))


class State(ABC):
    name: str
    is_shared = False  # other machines use its entries, and not all of them say so

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Every entry, without reading contents."""

    @abstractmethod
    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        """Each entry, with `digest` set, and its contents, in any order. Vanished entries are left out."""

    def of_unknown_kinds(self) -> list[Entry]:
        """Entries of kinds that only a later release knows.

        `entries` omits them, so no command changes them.
        """
        return []

    def include_uses(self) -> object:
        """Bring the entries' times of last use up to date, where that takes further reading."""
        return None

    def unreadable_parts(self) -> list[tuple[str, str]]:
        """The paths of this state's files that could not be read, each with the problem."""
        return []

    def require_readable(self) -> object:
        """Raise if the state has files but none that can be read, so that it is not mistaken for empty."""
        return None

    @property
    def has_contents(self) -> bool:
        return True

    def each(self, work: Callable[[Entry, Files], T], entries: Sequence[Entry]) -> Iterator[tuple[Entry, T]]:
        """Like `read`, but yields `work(entry, files)` instead of the files.

        `work` may run in another process.
        """
        return ((entry, work(entry, files)) for entry, files in self.read(entries))

    def in_batches(self, work: Callable[[Batch], T], entries: Sequence[Entry]) -> Iterator[Done[T]]:
        """Like `each`, but `work` is called with a batch of entries at a time."""
        return work_through(work, self.read(entries))

    def with_digests(self, entries: Sequence[Entry], others: Sequence[Entry] = ()) -> list[Entry]:
        """`others` are what they will be compared with. A copy of a sound one need not be examined again."""
        read = self.each(lambda entry, files: None, [entry for entry in entries if entry.digest is None])
        return [entry for entry in entries if entry.digest] + [entry for entry, _ in read]

    def with_code(self, entries: Sequence[Entry]) -> list[Entry]:
        read = self.each(code_digest, [entry for entry in entries if entry.code is None])
        return [entry for entry in entries if entry.code is not None] + [
            entry._replace(code=code) for entry, code in read
        ]

    def library_needs(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, list[Needs]]]:
        """What each entry's libraries need of the machine that loads them."""
        return self.each(lambda entry, files: needs_of(files), entries)

    def with_programs(self, entries: Sequence[Entry]) -> list[Entry]:
        return [entry.with_facts(facts) for entry, facts in self.each(program_facts, entries)]

    def with_code_and_programs(self, entries: Sequence[Entry]) -> list[Entry]:
        read = self.each(lambda *pair: (code_digest(*pair), program_facts(*pair)), entries)
        return [entry._replace(code=code).with_facts(facts) for entry, (code, facts) in read]


def work_through(work: Callable[[Batch], T], contents: Iterable[tuple[Entry, Files]]) -> Iterator[Done[T]]:
    for batch in split(contents, size_of_contents):
        yield [entry for entry, _ in batch], work(batch)


def size_of_contents(pair: tuple[Entry, Files]) -> int:
    return sum([len(file.data) for file in pair[1].values()])


def split(items: Iterable[T], size_of: Callable[[T], int], limit: int | None = None) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= (limit or BATCH_BYTES) or len(batch) >= BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def code_digest(entry: Entry, files: Files) -> str:
    """A digest of the entry's generated code, or an empty string if it has none."""
    text = FORMATS[entry.family].code(entry, files)
    return "" if text is None else text_digest(text)


def program_facts(entry: Entry, files: Files) -> dict[str, Any]:
    return FORMATS[entry.family].program_facts(entry, files) if entry.state == "ok" else {}


def code_digests(entry: Entry, files: Files) -> tuple[str, str | None]:
    """`code_digest`, and a second digest that ignores which compiler generated the code."""
    instructions = FORMATS[entry.family].instructions(entry, files)
    return code_digest(entry, files), instructions and text_digest(instructions)[:32]


class InMemory(State):
    def __init__(self, contents: Iterable[tuple[Entry, Files]], name: str = "memory") -> None:
        self.name = name
        self._contents = {e.copy_id: (e._replace(digest=exact_digest(files)), files) for e, files in contents}

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._contents.values()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        return (self._contents[entry.copy_id] for entry in entries)


def split_by_known_kind(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    return [e for e in entries if e.kind in KINDS], [e for e in entries if e.kind not in KINDS]


def describe_unknown_kinds(entries: Sequence[Entry]) -> str:
    kinds = sorted({plain(entry.kind[:60]) for entry in entries})
    listed = ", ".join(kinds[:_KINDS_SHOWN]) + (", ..." if len(kinds) > _KINDS_SHOWN else "")
    return f"{count(len(entries), 'entry')} {UNKNOWN_KIND} ({listed})"


def unknown_kinds_note(entries: Sequence[Entry], source: str) -> str:
    return f"skipped {describe_unknown_kinds(entries)} in {source}; upgrade cachectl to use them"
