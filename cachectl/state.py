"""A state is anything that entries can be read from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from cachectl.entry import Entry, Files, exact_digest, text_digest
from cachectl.formats import FORMATS
from cachectl.grouping import grouped

T = TypeVar("T")

# How much is in memory at once, and goes into one row group of a bundle.
BATCH_BYTES = 16 << 20
BATCH_ENTRIES = 10_000
INSTRUCTIONS = (
    "instructions"  # the fact in which a bundle without contents keeps the second of `code_digests`
)

Batch = list[tuple[Entry, Files]]
Done = tuple[list[Entry], T]  # a batch's entries as they were read, and what was made of their contents
Notify = Callable[[str], None]  # shows the user one line


class Progress(Protocol):
    def __call__(self, items: Iterable[T], label: str, total: int) -> Iterable[T]: ...


def no_progress(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    return items


def by_entry(progress: Progress, batches: Iterable[Done[T]], label: str, total: int) -> Iterable[Done[T]]:
    """Progress through batches, counted in entries."""
    steps = (None if number else batch for batch in batches for number in range(len(batch[0])))
    return filter(None, progress(steps, label, total))


class State(ABC):
    name: str

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Every entry, without reading contents."""

    @abstractmethod
    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        """Contents, in any order, each with its entry and exact digest. Vanished entries are left out."""

    def of_unknown_kinds(self) -> list[Entry]:
        """The entries of a later release's kinds. `entries` leaves them out, so no command touches them."""
        return []

    @property
    def has_contents(self) -> bool:
        return True

    def each(self, work: Callable[[Entry, Files], T], entries: Sequence[Entry]) -> Iterator[tuple[Entry, T]]:
        """`read`, with what `work` makes of the contents in their place. It may run in another process."""
        return ((entry, work(entry, files)) for entry, files in self.read(entries))

    def in_batches(self, work: Callable[[Batch], T], entries: Sequence[Entry]) -> Iterator[Done[T]]:
        """`each`, for work on many entries at once."""
        return work_through(work, self.read(entries))

    def with_digests(self, entries: Sequence[Entry]) -> list[Entry]:
        read = self.each(lambda entry, files: None, [entry for entry in entries if entry.digest is None])
        return [entry for entry in entries if entry.digest] + [entry for entry, _ in read]

    def with_code(self, entries: Sequence[Entry]) -> list[Entry]:
        read = self.each(code_digest, [entry for entry in entries if entry.code is None])
        return [entry for entry in entries if entry.code is not None] + [
            entry._replace(code=code) for entry, code in read
        ]


def work_through(work: Callable[[Batch], T], contents: Iterable[tuple[Entry, Files]]) -> Iterator[Done[T]]:
    for batch in split(contents, lambda pair: sum([len(file.data) for file in pair[1].values()])):
        yield [entry for entry, _ in batch], work(batch)


def split(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= BATCH_BYTES or len(batch) >= BATCH_ENTRIES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def code_digest(entry: Entry, files: Files) -> str:
    """Empty where the entry holds no generated code."""
    text = FORMATS[entry.family].code(entry, files)
    return "" if text is None else text_digest(text)


def code_digests(entry: Entry, files: Files) -> tuple[str, str | None]:
    """`code_digest`, and one that is the same for equal code from another compiler."""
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


def preference(entry: Entry, gpu: str | None = None) -> tuple[Any, ...]:
    """Sorts versions of one entry, best first, whatever order they came in."""
    return (
        entry.state != "ok",
        gpu is not None and entry.gpu != gpu,
        (entry.gpu is None, entry.gpu or ""),  # before latency, which means nothing across GPU models
        bool(entry.fact("contended")),
        not entry.fact("validated"),
        math.inf if entry.latency_ms is None else entry.latency_ms,
        entry.function is None,
        entry.digest or entry.mark,
        entry.created or 0,
    )


class Combined(State):
    """Several states as one, with the best version of each entry for each GPU model."""

    def __init__(self, states: Sequence[State], name: str) -> None:
        self.name, self._states = name, states
        self._best: dict[tuple[str, str | None], tuple[Entry, State]] = {}
        for state in states:
            for entry in state.entries():
                rival = self._best.get((entry.id, entry.gpu))
                if rival is None or preference(entry) < preference(rival[0]):
                    self._best[entry.id, entry.gpu] = (entry, state)

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._best.values()]

    def of_unknown_kinds(self) -> list[Entry]:
        return [entry for state in self._states for entry in state.of_unknown_kinds()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        for state, own in grouped(entries, lambda entry: self._best[entry.id, entry.gpu][1]).items():
            yield from state.read(own)
