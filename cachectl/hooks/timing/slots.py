"""One slot per core, shared by the processes that tune on a machine. A thread compiles only while it holds one.

A fixed share of threads per process would leave cores idle whenever a process has nothing to compile.
Slots are locked files, so a process that is killed gives its slots back. They are locked without filelock,
whose import could make the job's own forks fail.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from cachectl.machine.memory import available_bytes
from cachectl.util.parallel import usable_cores

PATIENCE_SECONDS = 30
_BYTES_PER_COMPILE = 1 << 30
_POLL_SECONDS, _RECOUNT_SECONDS = 0.005, 0.25


class _Queue:
    """This process's threads wait in line, so that only the first of them polls."""

    def __init__(self) -> None:
        self._line = threading.Lock()
        # The holders may be frozen. After a long wait, a process compiles without a slot, one kernel at a time.
        self._spare, self._is_starved = threading.Lock(), False
        self._names: list[str] = []
        self._counted_at = -_RECOUNT_SECONDS

    def take(self, held: ExitStack) -> None:
        directory = os.path.join(tempfile.gettempdir(), f"cachectl-cores-{os.getuid()}")
        os.makedirs(directory, 0o700, exist_ok=True)
        with self._line:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not any(_try_lock(os.path.join(directory, name), held) for name in self._slot_names()):
                self._is_starved |= time.monotonic() > deadline
                if self._is_starved and self._spare.acquire(blocking=False):
                    held.callback(self._spare.release)
                    return
                time.sleep(_POLL_SECONDS)
            self._is_starved = False

    def _slot_names(self) -> list[str]:
        """Those of the cores that this process may run on, as far as its quota and the free memory go."""
        if time.monotonic() - self._counted_at >= _RECOUNT_SECONDS:
            count = max(1, min(usable_cores(), available_bytes() // _BYTES_PER_COMPILE))
            self._names = [str(core) for core in sorted(os.sched_getaffinity(0))[:count]]
            self._counted_at = time.monotonic()
        return self._names


_queue = _Queue()
os.register_at_fork(after_in_child=lambda: vars(_queue).update(vars(_Queue())))


def take_slot() -> ExitStack:
    """Waits for a slot. Closing the result gives it back, and any thread may do that."""
    with ExitStack() as held:
        with suppress(OSError):  # without a usable directory there is nothing to share
            _queue.take(held)
        return held.pop_all()


def _try_lock(path: str, held: ExitStack) -> bool:
    with suppress(BlockingIOError):
        held.enter_context(_locked(path))
        return True
    return False


@contextmanager
def _locked(path: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            # Closing alone would not release the lock if a forked child shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)
