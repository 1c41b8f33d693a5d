"""Locks for a hooked process. A lock that cannot be had gives a warning, and the job goes on without it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial

from cachectl.errors import CachectlError, LockTimeout
from cachectl.formats import TUNING_KINDS
from cachectl.hooks.distributed import shortest_timeout
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.serve import pulse
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.request import Request
from cachectl.hooks.session import session
from cachectl.store import locks

_LOGGED_WAIT_SECONDS = 0.05
SILENT_WAIT_SECONDS = 5


# Kernels whose builders have stalled. They will again for other shapes, so nobody waits for them twice.
# A lock for each, kept until this process ends, tells the builder so.
_built_in_step: dict[str, ExitStack] = {}
os.register_at_fork(after_in_child=_built_in_step.clear)


@contextmanager
def holding_lock(
    directory: str,
    name: str,
    label: str,
    on_long_wait: Callable[[str], None] | None = None,
    on_stall: Callable[[], None] | None = None,
) -> Iterator[bool]:
    """Hold a lock if it can be had in time, and yield whether it was. The work is done either way.

    `on_long_wait` is told who holds it. `on_stall` is for a lock whose holder runs the job's code, and so may be
    waiting for this process. Such a lock is waited for only while its holder shows work.
    """
    timeout = session.settings.timeout
    if on_stall:  # should the holder only seem to work, its collective must still not time out
        timeout = min(timeout, shortest_timeout() / 2)
    has_stalled = pulse.stall_detector(directory, name) if on_stall else lambda: False

    def holders() -> str:
        return " and ".join(map(locks.describe_holder, locks.holders(directory, name))) or "another process"

    def announce(_: str) -> None:
        if on_long_wait:
            on_long_wait(holders())
        else:
            limit = f"for at most {timeout:g} s (CACHECTL_LOCK_TIMEOUT)"
            session.say_once(name, f"waiting {limit} for {holders()}, which is using {label}")

    with ExitStack() as stack:
        started, held = time.monotonic(), False
        try:
            stack.enter_context(
                locks.hold(
                    directory,
                    name,
                    timeout=timeout,
                    on_wait=announce,
                    silent_seconds=SILENT_WAIT_SECONDS,
                    give_up=has_stalled,
                )
            )
            held = True
        except LockTimeout:
            if on_stall and time.monotonic() - started < session.settings.timeout:
                on_stall()
                problem = f"holds {label}, and may be waiting for this process"
            else:
                problem = f"has kept {label} for over {timeout:g} s (CACHECTL_LOCK_TIMEOUT)"
            session.warn("timeout", f"{holders()} {problem}; going on without it")
        except locks.LocksUnavailable as error:
            session.warn("write", f"{error}; the job goes on, but processes may repeat each other's work")
        if held and on_stall:
            stack.enter_context(pulse.showing_work(directory, name))
        if (waited := time.monotonic() - started) > _LOGGED_WAIT_SECONDS:
            session.log("waited", name=label, seconds=round(waited, 3))
        yield held


def key_lock(request: Request) -> AbstractContextManager[object]:
    """Makes the processes that miss on one key take turns, so that only the first builds it."""
    if not (request.id and session.settings.wait) or _in_step_name(request) in _built_in_step:
        return nullcontext()
    is_tuning = request.kind in TUNING_KINDS
    if is_tuning and context.reservation:  # the key's holder may be waiting for the GPU, which we hold
        return nullcontext()

    def announce(holder: str) -> None:
        # Tunings are few, so each is named. Compiles are many.
        session.say_once(
            request.label if is_tuning else "compile",
            f"waiting for {holder}, which is {'tuning' if is_tuning else 'compiling'} {request.label}",
        )

    return holding_lock(*_lock_of(request), request.label, announce, partial(_build_in_step, request))


def is_being_built(request: Request) -> bool:
    with suppress(OSError, CachectlError):
        return session.settings.wait and locks.is_held(*_lock_of(request))
    return False


def _lock_of(request: Request) -> tuple[str, str]:
    return request.places[0].cache.shared(), f"{request.kind} {request.native_id[:16]}"


def _in_step_name(request: Request) -> str:
    return f"in step {short_hash(request.kind, request.kernel.identity, request.name)}"


def _build_in_step(request: Request) -> None:
    stack = _built_in_step.setdefault(name := _in_step_name(request), ExitStack())
    with suppress(CachectlError):
        stack.enter_context(locks.hold(request.places[0].cache.shared(), name, shared=True, timeout=1))


def is_built_in_step(request: Request) -> bool:
    """Whether this process or another has stopped waiting for this kernel, so that its build may need both."""
    if _in_step_name(request) in _built_in_step:
        return True
    try:
        with locks.hold(
            request.places[0].cache.shared(), _in_step_name(request), timeout=0.5, is_listed=False
        ):
            return False
    except CachectlError as error:
        return isinstance(error, LockTimeout)
