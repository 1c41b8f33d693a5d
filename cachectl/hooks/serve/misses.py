"""What follows a miss: wait for the key's lock, fetch, explain, build. A job that only hits never imports this."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from cachectl.formats import MANAGED, TUNING_KINDS
from cachectl.hooks.explain import Cause, reasons
from cachectl.hooks.explain.related import related
from cachectl.hooks.fetching.tiers import TimingPlaces, fetch
from cachectl.hooks.serve import changes, hook_store, tracking
from cachectl.hooks.serve.changes import REBUILD, SET_ASIDE
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.locking import key_lock
from cachectl.hooks.serve.request import Request
from cachectl.hooks.session import StrictMiss, session, summary
from cachectl.hooks.strict.outer_run import log_in_strict_outer_runs
from cachectl.hooks.timing import slots, turns
from cachectl.model.entry import iso_time

T = TypeVar("T")

_SHARED_WITH_CANDIDATES = ("first time", "new shape", "source changed", "compiler changed", "other GPU")
_numbers = itertools.count()


class Miss(NamedTuple):
    number: int  # within this process
    cause: Cause


@contextmanager
def taking_turn(
    request: Request,
    found: T | None,
    load: Callable[[], T | None],
    may_fetch: Callable[[], bool],
    timings: Callable[[], TimingPlaces],
    may_wait: bool,
) -> Iterator[T | None]:
    """The rest of `serve`, once its first lookup has missed, or has met another program's entry."""
    with turns.gpu_released(), key_lock(request) if may_wait else nullcontext():
        if found is None:  # the lock's last holder may have built it, but may also have failed or been killed
            found = load()
        changes.move_rival(request)
        if found is None and may_fetch() and fetch(request, timings):
            found = load()
        yield found


@contextmanager
def compiling(request: Request) -> Iterator[None]:
    """For a block inside `serve` in which the framework compiles the entry and saves it."""
    # A compile inside a compile, such as of a driver's module, needs no permission of its own.
    shares_cores = (context.sweep or "warmup" in session.settings.modes) and not context.has_slot
    with (
        context.compile_permit,
        slots.take_slot() if shares_cores else nullcontext(),
        within(compile_permit=nullcontext(), has_slot=True),
        recording_miss(request) as miss,
    ):
        changes.set_aside_unusable(request)
        yield
    tracking.record_build(request)
    _revise_reason(request, miss)


@contextmanager
def measuring(request: Request, **facts: Any) -> Iterator[dict[str, Any]]:
    """For a block in which the framework times something, and stores that over any earlier result.

    Yields the facts to record, which the block may add to.
    """
    replaces_one = bool(request.id and hook_store.find(request.places[0]))
    with recording_miss(request):
        yield facts
    tracking.record_build(request, overrules=replaces_one, **facts)


@contextmanager
def recording_miss(request: Request) -> Iterator[Miss]:
    """Logs the miss and how long the block takes to compile or tune. In strict mode it raises instead."""
    cause, strict = _with_objection(_cause(request), request), session.settings.strict
    fields = request.fields() | {"miss": next(_numbers), "candidate": request.is_candidate}
    fields["in_tuning"] = bool(context.sweep and context.sweep.cause)
    fields |= {"enclosed": True} if request.enclosing_build else {}
    session.log("miss", **fields, **cause.fields(), refused=strict)
    log_in_strict_outer_runs("miss", fields | cause.fields())
    tuning = request.kind in TUNING_KINDS
    if strict:
        raise refusal(request, "tuned" if tuning else "compiled", cause)
    started = time.monotonic()
    try:
        yield Miss(fields["miss"], cause)
    except Exception as error:
        fields |= {"failed": summary(error), "id": None}
        raise
    finally:
        request.build_seconds = round(time.monotonic() - started + request.front_end_seconds, 3)
        session.log("tuned" if tuning else "compiled", **fields, seconds=request.build_seconds)


def _with_objection(cause: Cause, request: Request) -> Cause:
    if not request.remote_objection:
        return cause
    objection = f"the remote's entry does not fit ({request.remote_objection})"
    return cause._replace(detail=f"{cause.detail}; {objection}" if cause.detail else objection)


def _revise_reason(request: Request, miss: Miss) -> None:
    """After a miss that nothing explained: if the compile gave the same code as before, the key is unstable."""
    nearest = miss.cause.nearest
    if (
        request.id
        and nearest
        and MANAGED[nearest.family].mark_is_code_hash
        and miss.cause.detail == reasons.UNEXPLAINED.detail
    ):
        with session.warn_on_failure():
            if (entry := hook_store.find(request.places[0])) and entry.mark == nearest.mark:
                session.log(
                    "explained", miss=miss.number, **reasons.UNSTABLE_KEY._replace(nearest=nearest).fields()
                )


def refusal(request: Request, action: str, cause: Cause) -> StrictMiss:
    why = f"{cause.reason}: {cause.detail}" if cause.detail else cause.reason
    return StrictMiss(
        f"strict mode: {request.label} would be {action} ({why}); warm it up first, or unset CACHECTL_STRICT"
    )


def _cause(request: Request) -> Cause:
    if request.not_cacheable:
        return Cause("not cacheable", request.not_cacheable)
    if request.damage:
        return Cause("damaged", request.damage)
    if cause := request.outdated or request.other_program:
        return cause
    with session.warn_on_failure():
        if request.id and (removal := related.last_removal(request.places[0], request.id)):
            record = removal.record
            if record.operation == REBUILD:
                return reasons.UNEXPLAINED
            if record.operation in (SET_ASIDE, "repair"):
                return Cause("damaged", "it was set aside")
            return Cause(
                "invalidated", f"{record.user} ran {record.operation} at {iso_time(record.time_ns / 1e9)}"
            )
        if (sweep := request.sweep) and sweep.cause == reasons.FIRST_TIME:
            return reasons.FIRST_TIME
        cause = request.refine(reasons.explain(request))
        if not (sweep or request.enclosing_build) or (cause.nearest and cause.reason != "new shape"):
            return cause
        if sweep and sweep.cause and sweep.cause.reason in _SHARED_WITH_CANDIDATES:
            return sweep.cause
        # Candidates differ from each other in their arguments, which is no new shape.
        return reasons.FIRST_TIME if cause.reason == "new shape" else cause
    return reasons.FIRST_TIME
