"""One request to a framework's cache, told in terms that know no framework."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.cache import Cache
from cachectl.entry import Entry, entry_id, fingerprint
from cachectl.machine.gpus import Gpu
from cachectl.names import KernelName

_SHOWN_CHARACTERS = 300
_UNKNOWN = KernelName(None)


class Place(NamedTuple):
    cache: Cache  # as the framework has it now, which may not be what the environment said at start
    key: str


class Cause(NamedTuple):
    reason: str
    detail: str | None = None
    nearest: Entry | None = None  # the entry that it was compared with

    def fields(self) -> dict[str, Any]:
        return {"reason": self.reason, "detail": self.detail, "nearest": self.nearest and self.nearest.id}


Traits = Callable[[], dict[str, Any]]


@dataclass
class Work:
    kind: str
    name: str | None  # as on disk
    kernel: KernelName = _UNKNOWN
    arguments: str | None = None
    call: str | None = None  # the arguments however they were spelt, and the closure
    places: list[Place] = field(default_factory=list)  # in the order they are read; the first is written
    not_cacheable: str | None = None  # why the framework stores nothing
    gpu: Callable[[], Gpu | None] = lambda: None
    # What it is built from and by, kept as facts so that `reasons` can explain later misses.
    source_traits: Traits = dict
    compiler_traits: Traits = dict
    # Why the stored entry is not what the source gives now, though the framework's key finds it.
    find_outdated: Callable[[Entry | None], Cause | None] = lambda entry: None
    outdated: Cause | None = None
    damage: str | None = None  # what was wrong with the stored entry

    @property
    def function(self) -> str | None:
        return self.kernel.function

    @property
    def id(self) -> str | None:
        return entry_id(self.kind, self.places[0].key) if self.places and not self.not_cacheable else None

    @property
    def label(self) -> str:
        name = self.kernel.nested if self.function else self.name or "?"
        return name if self.arguments is None else f"{name}({self.arguments})"

    @property
    def sweep(self) -> Sweep | None:
        """The tuning that this is a candidate of. Other kernels may run during one, to prepare its inputs."""
        sweep = context.sweep
        return sweep if sweep and sweep.kernel == self.kernel and self.kind.endswith("-kernel") else None

    def traits(self) -> dict[str, Any]:
        return self.compiler_traits() | self.source_traits()

    def place_facts(self) -> dict[str, Any]:
        _, module, qualname, source, twin = self.kernel
        return {"module": module, "qualname": qualname, "location": source, "twin": twin or None}

    def name_facts(self, kind: str) -> dict[str, Any]:
        """`series` is the same for a kernel's entries of one kind, and `call` for the versions of one of them."""
        if not self.function:
            return {}
        series = short_hash(kind, self.kernel.identity)
        named = {"function": self.function, "arguments": self.arguments, **self.place_facts()}
        return named | {"series": series, "call": short_hash(series, self.call or self.arguments)}

    def fields(self) -> dict[str, Any]:
        """How an event names it."""
        _, module, qualname, source, twin = self.kernel
        named = {"name": self.function or self.name, "module": module, "qualname": qualname, "source": source}
        return {"kind": self.kind, **named, "twin": twin, "arguments": self.arguments, "id": self.id}


class Sweep(NamedTuple):
    """A tuning that is under way."""

    kernel: KernelName
    cause: Cause | None  # None: the tuning was stored, so each missing candidate has its own
    stored: bool  # if not, every process needs the losers too


class _Context(threading.local):
    request: Any = None
    call: Any = None  # what an adapter is in the middle of
    sweep: Sweep | None = None
    traced: Any = None  # the function whose compile is asked for only to see its program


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
