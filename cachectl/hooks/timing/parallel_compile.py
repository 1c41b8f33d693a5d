"""Compiling a sweep's candidates on several threads, before any of them is timed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cachectl.hooks.serve import gpu
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.tuning import result_or_error
from cachectl.hooks.session import session
from cachectl.hooks.timing.slots import take_slot
from cachectl.util.parallel import usable_cores

# A thread whose program another candidate is already compiling only waits, so it must not use up a core.
_THREADS_PER_COMPILE = 4


def compiles_at_once(most: int | None = None) -> int:
    return min(most or usable_cores(), session.settings.max_workers)


def compile_all(compiles: Sequence[Callable[[], Any]], most_at_once: int | None = None) -> list[Any]:
    """What each function returned, or the exception that it raised."""
    from concurrent.futures import ThreadPoolExecutor  # which an exit handler could not import

    at_once = compiles_at_once(most_at_once)
    sweep, permit = context.sweep, threading.Semaphore(at_once)

    def attempt(compile: Callable[[], Any]) -> Any:
        with within(sweep=sweep, compile_permit=permit):
            return result_or_error(compile)

    pool = ThreadPoolExecutor(at_once * _THREADS_PER_COMPILE, "cachectl-compile", gpu.device_selector())
    try:
        return list(pool.map(attempt, compiles))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, only the running compiles are waited for


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Does work that would follow anyway on another thread, while the block waits for a compiler."""

    def attempt() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, name="cachectl-meanwhile")
    with suppress(RuntimeError):
        if compiles_at_once() > 1:
            thread.start()
    yield
    if thread.is_alive():
        thread.join()


class Compilers:
    """For compiles that this thread begins, one after another, and that other threads finish."""

    def __init__(self) -> None:
        self._permits = threading.Semaphore(compiles_at_once())
        self._threads: list[threading.Thread] = []
        self._inherited = {"sweep": context.sweep, "shared_work": context.shared_work, "has_slot": True}
        self._select_device = gpu.device_selector()

    def __enter__(self) -> Compilers:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        for thread in self._threads if error_type is None else ():  # an interrupted job does not wait
            thread.join()

    @contextmanager
    def slot(self) -> Iterator[Callable[[Callable[[], object]], None]]:
        """Waits for a core. Yields a function that hands it over to a new thread, with the work to do there."""

        def start(work: Callable[[], object]) -> None:
            thread = threading.Thread(
                target=self._run, args=(work, handed := held.pop_all()), name="cachectl-compile"
            )
            try:
                thread.start()
            except RuntimeError:  # no more threads are allowed
                handed.close()
            else:
                self._threads.append(thread)

        with ExitStack() as held, within(has_slot=True):
            held.enter_context(self._permits)
            held.enter_context(take_slot())
            yield start

    def _run(self, work: Callable[[], object], slot: ExitStack) -> None:
        with slot, suppress(BaseException), within(**self._inherited):  # the sweep meets any error again
            self._select_device()
            work()
