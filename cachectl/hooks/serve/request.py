"""One request for a kernel or a tuning, as an adapter describes it to the code that serves all frameworks."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cachectl.formats import FORMATS, KINDS
from cachectl.formats.spec import Role
from cachectl.hooks.explain import UNPROVED, Cause
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.serve.context import Sweep, context
from cachectl.hooks.session import StrictMiss, summary
from cachectl.machine import Gpu
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, Files, entry_id
from cachectl.model.names import KernelName
from cachectl.model.private_facts import PUBLIC
from cachectl.model.program_keys import key_for_program

_UNKNOWN = KernelName(None)


class Place(NamedTuple):
    cache: Cache  # as the framework has it now, which may not be what the environment said at start
    key: str


Traits = Callable[[], dict[str, Any]]


@dataclass
class Request:
    kind: str
    name: str | None  # as on disk
    kernel: KernelName = _UNKNOWN
    arguments: str | None = None  # as they are shown and recorded, and so `screened`
    # The arguments and the closure, the same whether passed by position or by name. Only its hash is kept.
    call: str | None = None
    places: list[Place] = field(default_factory=list)  # in the order they are read; the first is written
    not_cacheable: str | None = None  # why the framework stores nothing
    public: tuple[str, ...] = ()  # what `screened` may show of its arguments and closure
    parameters: Sequence[str] | None = None  # the names of the values that `arguments` gives by position
    gpu: Callable[[], Gpu | None] = lambda: None
    # Its source and its compiler. Both are kept as facts so that `reasons` can explain later misses.
    source_traits: Traits = dict
    compiler_traits: Traits = dict
    # Why the stored entry is not what the source gives now, though the framework's key finds it.
    # None where the key covers the whole program.
    find_outdated: Callable[[Entry, Files], Cause | None] | None = None
    # Tells this program from others under the key. It may run the compiler's front end.
    program_id: Callable[[], str | None] = lambda: None
    needs_hooks: bool = False  # it is known to depend on more than its key, so it never gets that key
    # Makes the reason for a miss more precise, from the files of the entry that it was compared with.
    refine: Callable[[Cause], Cause] = lambda cause: cause
    # A name shared with entries under other keys that may hold the same result. It may run the front end.
    alias: Callable[[], str | None] = lambda: None
    is_equivalent: Callable[[Entry], bool] = lambda entry: True  # for one of those, once it is proved
    # The files of such an entry, as they must be under this request's key.
    copy_of: Callable[[Files], Files] = lambda files: files
    is_key_fixed: bool = False  # another process has chosen it, or an equivalent entry lies there
    other_keys: list[str] = field(default_factory=list)  # another process may have stored it under these
    enclosing_build: str | None = field(default_factory=lambda: context.enclosing_build)

    # What serving it has found so far. A framework may look up and build in separate calls, so it is kept here.
    outdated: Cause | None = None  # the entry at its place is not proved, and must be replaced
    other_program: Cause | None = None  # the key led to another program, which stays
    rival: Entry | None = None  # that program's entry, while it still lies under the framework's key
    damage: str | None = None  # what was wrong with the stored entry
    lacks_a_part: bool = False  # the stored entry is sound, and a fetched one is merged into it
    remote_objection: str | None = None  # why the remote's entry does not fit this machine
    facts_from_remote: Mapping[str, Any] = field(default_factory=dict)  # to record with a build
    overrules_remote: bool = False  # the remote has an outdated version in the slot that a build will take
    proof_seconds: float = 0.0
    front_end_seconds: float = 0.0  # spent before the build on work that it goes on from
    build_seconds: float | None = None  # set once it has been compiled or tuned

    @property
    def function(self) -> str | None:
        return self.kernel.function

    @property
    def id(self) -> str | None:
        return entry_id(self.kind, self.places[0].key) if self.places and not self.not_cacheable else None

    @property
    def native_id(self) -> str:
        return entry_id(self.kind, key_for_program(self.places[0].key, None))

    @property
    def label(self) -> str:
        name = self.kernel.nested if self.function else self.name or "?"
        return name if self.arguments is None else f"{name}({self.arguments})"

    @property
    def sweep(self) -> Sweep | None:
        """The tuning that this is a candidate of. Other kernels may run during one, to prepare its inputs."""
        sweep = context.sweep
        is_candidate = sweep and sweep.kernel == self.kernel and KINDS[self.kind].role == Role.KERNEL
        return sweep if is_candidate else None

    @property
    def is_candidate(self) -> bool:
        """Whether it is a candidate of a tuning that is stored, so that a warm start needs it only if it wins."""
        return bool(self.sweep and self.sweep.stored)

    @property
    def is_entry_unusable(self) -> bool:
        return bool(self.damage or self.outdated)

    def change_key(self, key: str) -> None:
        self.places = [place._replace(key=key) for place in self.places]

    def use_key_for(self, program_id: str | None) -> None:
        self.change_key(key_for_program(self.places[0].key, program_id))

    def judge(self, entry: Entry, files: Files) -> tuple[Entry, Cause | None]:
        """The entry with what its files say about its program, and why that is not the current source's."""
        if self.find_outdated is None:
            return entry, None
        started = time.monotonic()
        try:
            if entry.state == "ok":
                entry = entry.with_facts(FORMATS[entry.family].program_facts(entry, files))
            return entry, self.find_outdated(entry, files)
        except StrictMiss:
            raise
        except Exception as error:
            return entry, Cause(UNPROVED, summary(error), entry)
        finally:
            self.proof_seconds += time.monotonic() - started

    def has_text_of(self, entry: Entry) -> bool:
        """Whether the kernel and its helpers read as they did for the entry, though they may have moved."""
        now = self.source_traits()
        return all(now.get(name) == entry.fact(name) for name in ("functions", "text"))

    def traits(self) -> dict[str, Any]:
        return self.compiler_traits() | self.source_traits()

    def definition_facts(self) -> dict[str, Any]:
        _, module, qualname, source, twin = self.kernel
        return {"module": module, "qualname": qualname, "location": source, "twin": twin or None}

    def name_facts(self, kind: str) -> dict[str, Any]:
        """`series` is the same for a kernel's entries of one kind, and `call` for the versions of one of them."""
        if not self.function:
            return {}
        series = short_hash(kind, self.kernel.identity)
        named = {"function": self.function, "arguments": self.arguments, **self.definition_facts()}
        named |= {PUBLIC: list(self.public) or None}
        return named | {"series": series, "call": short_hash(series, self.call or self.arguments)}

    def fields(self) -> dict[str, Any]:
        """The fields that name this request in the run's log."""
        _, module, qualname, source, twin = self.kernel
        named = {"name": self.function or self.name, "module": module, "qualname": qualname, "source": source}
        call = {"arguments": self.arguments, PUBLIC: self.public}
        return {"kind": self.kind, **named, "twin": twin, **call, "id": self.id}
