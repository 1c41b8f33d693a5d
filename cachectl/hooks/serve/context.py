"""What the current thread is doing. A framework's own calls carry none of this from one hook to the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from cachectl.hooks.explain import Cause
from cachectl.model.names import KernelName


class Sweep(NamedTuple):
    """A tuning that is under way."""

    kernel: KernelName
    cause: Cause | None  # None for a validation, where each missing candidate has a cause of its own
    stored: bool  # whether its result will be stored; if not, every process needs the losing candidates too
    tuning_id: str | None = None


class SharedWork:
    """What the compiler has done for the candidates of one tuning, and need not do again."""

    def __init__(self) -> None:
        self.programs: dict[str, str | Exception] = {}  # by entry id, or why there is none
        # What the front end has made, by its input and by the digest of all else that it reads, where that is known.
        self.modules: dict[tuple[str, str | None], list[Any]] = {}
        # Compiles that were begun ahead of the sweep. Calling one finishes it.
        self.compiles: dict[str, Callable[[], Any]] = {}
        # The used part of a library, by the library's path and the functions called.
        self.excerpts: dict[tuple[str, ...], str | None] = {}
        self.traits: dict[str, dict[str, Any]] = {}  # of a source, by its key
        self.lock = threading.Lock()

    def after_callback(self) -> None:
        """The program's callback may have changed anything that a kernel reads."""
        self.modules = {given: made for given, made in self.modules.items() if given[1]}


class _Context(threading.local):
    call: Any = None  # the adapter's own note of the framework call that is under way
    sweep: Sweep | None = None
    enclosing_build: str | None = None  # the kind of the entry whose build time includes what is built now
    probe: Any = None  # the `Probe` that `ask_for` is running
    shared_work: SharedWork | None = None  # set while a tuning is served
    compile_permit: Any = nullcontext()  # held while compiling, to limit one sweep's compiles at a time
    has_slot = False  # whether this thread holds one of `timing.slots`
    timer: Any = None  # what replaces the framework's default timer, given that one and its arguments
    reservation: Any = None  # set while the GPU is reserved for timing


context = _Context()


@contextmanager
def within(**values: Any) -> Iterator[None]:
    before = {name: getattr(context, name) for name in values}
    vars(context).update(values)
    try:
        yield
    finally:
        vars(context).update(before)
