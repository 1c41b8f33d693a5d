"""A state is anything that entries can be read from."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from cachectl.entry import Entry, Files, exact_digest, text_digest
from cachectl.formats import FORMATS

T = TypeVar("T")


class Progress(Protocol):
    def __call__(self, items: Iterable[T], label: str, total: int) -> Iterable[T]: ...


def no_progress(items: Iterable[T], label: str, total: int) -> Iterable[T]:
    return items


class State(ABC):
    name: str

    @abstractmethod
    def entries(self) -> list[Entry]:
        """Every entry, without reading contents."""

    @abstractmethod
    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        """Contents, in any order, each with its entry and exact digest. Vanished entries are left out."""

    @property
    def has_contents(self) -> bool:
        return True

    def with_digests(self, entries: Sequence[Entry]) -> list[Entry]:
        unread = [entry for entry in entries if entry.digest is None]
        return [entry for entry in entries if entry.digest] + [entry for entry, _ in self.read(unread)]

    def with_code(self, entries: Sequence[Entry]) -> list[Entry]:
        unread = [entry for entry in entries if entry.code is None]
        return [entry for entry in entries if entry.code is not None] + [
            coded(*pair) for pair in self.read(unread)
        ]


def coded(entry: Entry, files: Files) -> Entry:
    """The entry with its code digest, which is empty where it holds no generated code."""
    text = FORMATS[entry.family].code(entry, files)
    return entry._replace(code="" if text is None else text_digest(text))


class InMemory(State):
    def __init__(self, contents: Iterable[tuple[Entry, Files]], name: str = "memory") -> None:
        self.name = name
        self._contents = {e.id: (e._replace(digest=exact_digest(files)), files) for e, files in contents}

    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self._contents.values()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        return (self._contents[entry.id] for entry in entries)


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

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        wanted: dict[State, list[Entry]] = {}
        for entry in entries:
            wanted.setdefault(self._best[entry.id, entry.gpu][1], []).append(entry)
        for state, own in wanted.items():
            yield from state.read(own)
