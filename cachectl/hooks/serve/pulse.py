"""A lock's holder shows that it is at work, so that nobody waits for one that is itself waiting.

A holder may wait for its peers in any way: a collective, a kernel that spins, a file that it polls. So only what is
known to end counts as work. The sign is a second lock that is taken and released in turn, since other hosts see that
at once, and it stops by itself if the holder is frozen.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from cachectl.errors import CachectlError
from cachectl.hooks.frameworks import COMPILING_MODULES, PASS_MODULES
from cachectl.store import locks
from cachectl.util.processes import cpu_seconds_of_descendants

STALL_SECONDS = 10
_SAMPLE_SECONDS, _BEAT_SECONDS = 0.1, 1.0
_BUSY_SHARE = 0.02  # of one core
_COMPILE_SLOTS = "cachectl.hooks.timing.slots"
_WAITS_THAT_END = (
    "cachectl.store.locks",
    "cachectl.hooks.fetching.remote_tier",
    "cachectl.remote.",
    _COMPILE_SLOTS,
)


class _Position(NamedTuple):
    module: str = ""  # the innermost one that is no part of Python
    instruction: tuple[int, int] = (0, 0)
    is_in_python: bool = False  # it has called Python's library, as to wait for a compiler's process


@dataclass(eq=False)
class _Pulse:
    directory: str
    name: str
    thread: int = field(default_factory=threading.get_ident)
    position: _Position = field(default_factory=_Position)
    was_compiling: bool = False  # in any sample since the last beat
    was_queueing: bool = False
    held: ExitStack | None = None

    def beat(self) -> None:
        if self.held:
            return self.stop()
        with suppress(CachectlError), ExitStack() as stack:
            stack.enter_context(locks.hold(self.directory, self.name, timeout=0.05, is_listed=False))
            self.held = stack.pop_all()

    def stop(self) -> None:
        if self.held:
            self.held.close()
        self.held = None


class _PulseThread(threading.Thread):
    """One for all the locks of this process. It ends with the last of them."""

    def __init__(self) -> None:
        super().__init__(name="cachectl-pulse", daemon=True)
        self.pulses, self.done = set[_Pulse](), threading.Event()

    def run(self) -> None:
        is_busy, last_beat, pulses = _cpu_meter(), time.monotonic(), set[_Pulse]()
        while not self.done.wait(_SAMPLE_SECONDS):
            earlier, pulses = pulses, self.pulses.copy()
            for pulse in earlier - pulses:
                pulse.stop()
            _sample(pulses)
            if time.monotonic() - last_beat >= _BEAT_SECONDS:
                has_used_cpu, last_beat = is_busy(), time.monotonic()
                for pulse in pulses:
                    if pulse.was_queueing or (pulse.was_compiling and has_used_cpu):
                        pulse.beat()
                    pulse.was_compiling = pulse.was_queueing = False
        for pulse in pulses:
            pulse.stop()


def _sample(pulses: set[_Pulse]) -> None:
    positions = {thread: _position_of(frame) for thread, frame in sys._current_frames().items()}
    is_slot_awaited = any(each.module == _COMPILE_SLOTS for each in positions.values())
    for pulse in pulses:
        before, pulse.position = pulse.position, positions.get(pulse.thread, _Position())
        module = f"{pulse.position.module}."
        # A launch may spin until a peer comes. So only a compiler's pass may stay at one instruction.
        is_moving = pulse.position != before or pulse.position.is_in_python or module.startswith(PASS_MODULES)
        pulse.was_compiling |= is_moving and module.startswith(COMPILING_MODULES)
        pulse.was_queueing |= module.startswith(_WAITS_THAT_END) or is_slot_awaited


def _position_of(innermost: FrameType) -> _Position:
    frame: FrameType | None = innermost
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module == "__main__" or module.partition(".")[0] not in sys.stdlib_module_names:
            return _Position(module, (id(frame), frame.f_lasti), frame is not innermost)
        frame = frame.f_back
    return _Position()


def _cpu_meter() -> Callable[[], bool]:
    """Tells whether this process or its descendants have computed since the last call."""
    own, others = time.process_time() - time.thread_time(), 0.0

    def is_busy() -> bool:
        nonlocal own, others
        own_before, own = own, time.process_time() - time.thread_time()
        if own - own_before > _BUSY_SHARE * _BEAT_SECONDS:
            return True
        others_before, others = others, cpu_seconds_of_descendants()
        return others - others_before > _BUSY_SHARE * _BEAT_SECONDS

    return is_busy


_mutex, _watcher = threading.Lock(), _PulseThread()


def _forget_after_fork() -> None:
    global _mutex, _watcher
    _mutex, _watcher = threading.Lock(), _PulseThread()


os.register_at_fork(after_in_child=_forget_after_fork)


@contextmanager
def showing_work(directory: str, name: str) -> Iterator[None]:
    global _watcher
    pulse, watcher = _Pulse(directory, f"pulse of {name}"), _watcher
    try:
        with _mutex, suppress(RuntimeError):  # if no thread can be started, the others will not wait long
            watcher = _watcher
            watcher.pulses.add(pulse)
            if len(watcher.pulses) == 1:
                watcher.start()
        yield
    finally:
        with _mutex:
            watcher.pulses.discard(pulse)
            if not watcher.pulses and watcher is _watcher:
                _watcher = _PulseThread()
                watcher.done.set()
        if watcher.done.is_set() and watcher.is_alive():
            watcher.join()


def stall_detector(directory: str, name: str) -> Callable[[], bool]:
    """For a waiter to call often. It tells whether the lock's holder has shown no work for `STALL_SECONDS`."""
    last_seen, changed_at = False, time.monotonic()

    def has_stalled() -> bool:
        nonlocal last_seen, changed_at
        if (seen := locks.is_held(directory, f"pulse of {name}")) != last_seen:
            last_seen, changed_at = seen, time.monotonic()
        return time.monotonic() - changed_at > STALL_SECONDS

    return has_stalled
