"""One request to a framework's cache, told in terms that know no framework."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.entry import entry_id, fingerprint
from cachectl.locations import Cache

_SHOWN_CHARACTERS = 300


class Place(NamedTuple):
    cache: Cache  # as the framework has it now, which may not be what the environment said at start
    key: str


class Gpu(NamedTuple):
    name: str
    arch: str | None
    sm_count: int | None
    uuid: str

    def is_called(self, name: str | None) -> bool:
        """FlagGems' file names spell a space as an underscore."""
        return name is not None and name.replace("_", " ") == self.name.replace("_", " ")


@dataclass
class Work:
    kind: str
    name: str | None  # as on disk
    function: str | None = None
    arguments: str | None = None
    places: list[Place] = field(default_factory=list)  # in the order they are read; the first is written
    not_cacheable: str | None = None  # why the framework stores nothing
    gpu: Callable[[], Gpu | None] = lambda: None
    # What its key is made of, kept as facts so that `reasons` can explain later misses.
    traits: Callable[[], dict[str, Any]] = dict
    damage: str | None = None  # what was wrong with the stored entry

    @property
    def id(self) -> str | None:
        return entry_id(self.kind, self.places[0].key) if self.places and not self.not_cacheable else None

    @property
    def label(self) -> str:
        name = self.function or self.name or "?"
        return name if self.arguments is None else f"{name}({self.arguments})"

    @property
    def sweep(self) -> Sweep | None:
        """The tuning that this is a candidate of. Other kernels may run during one, to prepare its inputs."""
        sweep = context.sweep
        return sweep if sweep and sweep.function == self.function and self.kind.endswith("-kernel") else None

    def fields(self) -> dict[str, Any]:
        """How an event names it."""
        return {
            "kind": self.kind,
            "name": self.function or self.name,
            "arguments": self.arguments,
            "id": self.id,
        }


class Cause(NamedTuple):
    reason: str
    detail: str | None = None


class Sweep(NamedTuple):
    """A tuning that is under way."""

    function: str | None
    cause: Cause | None  # None: the tuning was stored, so each missing candidate has its own
    stored: bool  # if not, every process needs the losers too


class _Context(threading.local):
    request: Any = None
    call: Any = None  # what an adapter is in the middle of
    sweep: Sweep | None = None


context = _Context()


@contextmanager
def within(**values: Any) -> Iterator[None]:
    before = {name: getattr(context, name) for name in values}
    vars(context).update(values)
    try:
        yield
    finally:
        vars(context).update(before)


def short_hash(*parts: object) -> str:
    return fingerprint(ascii(parts).encode())


def as_json(value: Any) -> Any:
    """The value as it reads after a trip through a JSON file."""
    return json.loads(json.dumps(value, default=stable_repr))


def stable_repr(value: object) -> str:
    """The same in every process, and for a tensor without its contents."""
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    if dtype is not None and isinstance(shape, tuple) and shape:
        return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    if type(value) in (tuple, list):
        items = ", ".join(map(stable_repr, value))  # type: ignore[call-overload]
        return f"({items})" if type(value) is tuple else f"[{items}]"
    return repr(value) if isinstance(value, str) else re.sub(" at 0x[0-9a-f]+", "", repr(value))


def call_text(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """A long text is cut, and ends in a hash that keeps different calls apart."""
    text = ", ".join([*map(stable_repr, args), *(f"{name}={stable_repr(v)}" for name, v in kwargs.items())])
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}...{short_hash(text)}"
