"""What a hit and a miss leave behind: an event in the run's log, and facts about the entry."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from cachectl.entry import Entry, iso_time
from cachectl.formats import TUNING_KINDS
from cachectl.formats.installed import installed_build
from cachectl.hooks import reasons, shelf
from cachectl.hooks.patching import is_theirs
from cachectl.hooks.session import StrictMiss, session, summary
from cachectl.hooks.work import Cause, Place, Work
from cachectl.machine.mounts import mount_of

T = TypeVar("T")

_ENTRY = "_cachectl_entry"
_SHARED_WITH_CANDIDATES = ("first time", "new shape", "source changed", "compiler changed", "other GPU")
_numbers = itertools.count()


class Miss(NamedTuple):
    number: int  # within this process
    cause: Cause


def hit(work: Work, place: Place, entry: Entry | None, **facts: Any) -> None:
    if not _is_news(work):  # Triton looks a launcher up again for every kernel that shares it
        return
    session.log("hit", **work.fields(), candidate=_is_candidate(work))
    if entry:
        with session.bookkeeping():
            _warn_if_foreign(work, entry)
            _note_use(work, place, entry, facts)


@contextmanager
def miss(work: Work) -> Iterator[Miss]:
    """Around the compile or tuning. In strict mode it raises instead."""
    cause, strict = _cause(work), session.settings.strict
    fields = work.fields() | {"miss": next(_numbers), "candidate": _is_candidate(work)}
    session.log("miss", **fields, **cause.fields(), refused=strict)
    tuning = work.kind in TUNING_KINDS
    if strict:
        raise refusal(work, "tuned" if tuning else "compiled", cause)
    started = time.monotonic()
    try:
        yield Miss(fields["miss"], cause)
    except Exception as error:
        fields |= {"failed": summary(error), "id": None}
        raise
    finally:
        session.log("tuned" if tuning else "compiled", **fields, seconds=round(time.monotonic() - started, 3))


def revise_reason(work: Work, miss: Miss) -> None:
    """Where no named part differed, the compile shows whether anything did: tilelang's mark is its code's hash."""
    nearest = miss.cause.nearest
    if (
        work.id
        and nearest
        and nearest.family == "tilelang"
        and miss.cause.detail == reasons.UNEXPLAINED.detail
    ):
        with session.bookkeeping():
            if (entry := shelf.find(work.places[0])) and entry.mark == nearest.mark:
                session.log(
                    "explained", miss=miss.number, **reasons.UNSTABLE_KEY._replace(nearest=nearest).fields()
                )


def refusal(work: Work, action: str, cause: Cause) -> StrictMiss:
    why = f"{cause.reason}: {cause.detail}" if cause.detail else cause.reason
    return StrictMiss(
        f"strict mode: {work.label} would be {action} ({why}); warm it up first, or unset CACHECTL_STRICT"
    )


def load_or_bypass(work: Work, load: Callable[[], T | None]) -> T | None:
    """A whole entry that fails to load may be fine on another machine, so it is left where it is."""
    try:
        return load()
    except Exception as error:
        if not is_theirs(error):
            raise
        unloadable(work, summary(error))
        return None


def unloadable(work: Work, problem: str) -> None:
    work.not_cacheable = f"the stored entry does not load here ({problem})"
    mount = mount_of(work.places[0].cache.path)
    advice = "`cachectl invalidate` removes it"
    if mount and "noexec" in mount.options:
        advice = f"{mount.point} is mounted noexec, so put the cache elsewhere"
    session.warn("unloadable", f"{work.label}: {work.not_cacheable}; {advice}")


def made(work: Work, **facts: Any) -> None:
    if work.id:
        _is_news(work)
        accompany(work, work.places[0], facts)


def accompany(work: Work, place: Place, facts: dict[str, Any] | None) -> None:
    """Note an entry that this work has just made, with these facts, or without any: has only used.

    Only the maker knows the origin. A hit on an entry of unknown origin leaves it unknown.
    """
    with session.bookkeeping():
        entry = shelf.find(place)
        if entry and facts is None:
            _note_use(work, place, entry, {})
        elif entry and facts is not None:
            gpu = work.gpu()
            origin = work.traits() | ({"gpu": gpu.name, "sm_count": gpu.sm_count} if gpu else {})
            shelf.note(place.cache, entry, _news(entry, origin | facts | work.name_facts(entry.kind)))
            shelf.note_checksums(place, entry)


def label_kernel(kernel: object, work: Work) -> None:
    """Frameworks serve a winner from memory, so the kernel itself has to say which entry it is."""
    if work.id:
        with suppress(AttributeError):
            setattr(kernel, _ENTRY, work.id)


def needed(kernel: object) -> None:
    if session.settings.modes and (entry := getattr(kernel, _ENTRY, None)):
        session.log("needed", id=entry)


def _note_use(work: Work, place: Place, entry: Entry, facts: dict[str, Any]) -> None:
    seen = facts | work.name_facts(entry.kind)
    if work.function and not entry.fact("functions"):
        # The hit vouches for what the framework's key covers, which constants may escape.
        seen |= {name: value for name, value in work.source_traits().items() if name != "constants"}
    shelf.note(place.cache, entry, _news(entry, seen))


def _news(entry: Entry, seen: dict[str, Any]) -> dict[str, Any]:
    """This use, and those facts that are not known yet."""
    known = (entry.facts or {}) | {"function": entry.function, "arguments": entry.arguments}
    news = {name: value for name, value in seen.items() if known.get(name) != value}
    return news | {"last_used": time.time(), "used_in": session.run}


def _is_news(work: Work) -> bool:
    """True only at the first call for an entry."""
    seen = (work.id, _is_candidate(work))
    news = seen not in session.logged_entries
    session.logged_entries.add(seen)
    return news


def _is_candidate(work: Work) -> bool:
    return bool(work.sweep and work.sweep.stored)


def _cause(work: Work) -> Cause:
    if work.not_cacheable:
        return Cause("not cacheable", work.not_cacheable)
    if work.damage:
        return Cause("damaged", work.damage)
    if work.outdated:
        return work.outdated
    with session.bookkeeping():
        if work.id and (removal := shelf.removed_by(work.places[0], work.id)):
            if removal.operation == shelf.REBUILD:
                return reasons.UNEXPLAINED
            if removal.operation in (shelf.SET_ASIDE, "repair"):
                return Cause("damaged", "it was set aside")
            return Cause(
                "invalidated", f"{removal.user} ran {removal.operation} at {iso_time(removal.time_ns / 1e9)}"
            )
        sweep, cause = work.sweep, reasons.explain(work)
        if not sweep or (cause.nearest and cause.reason != "new shape"):
            return cause
        if sweep.cause and sweep.cause.reason in _SHARED_WITH_CANDIDATES:
            return sweep.cause
        # Candidates differ from each other in their arguments, which is no new shape.
        return reasons.FIRST_TIME if cause.reason == "new shape" else cause
    return reasons.FIRST_TIME


def _warn_if_foreign(work: Work, entry: Entry) -> None:
    """Neither the GPU model nor tilelang's build is part of a key."""
    gpu = work.gpu() if entry.gpu and work.kind in TUNING_KINDS else None
    if gpu and not gpu.is_called(entry.gpu):
        session.warn(
            "other GPU",
            f"{work.label} was tuned on {entry.gpu}, and this is {gpu.name}; "
            "give each model its own CACHECTL_ROOT, or run mode validate",
        )
    build = entry.fact("build") if entry.family == "tilelang" else None
    if build and installed_build("tilelang") not in (build, None):
        session.warn(
            "other build",
            f"{work.label} was compiled by another build of {entry.producer or 'tilelang'}; "
            "`cachectl invalidate` makes this build compile it",
        )
