"""Recording hits and builds: an event in the run's log, and facts about the entry."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any, TypeVar

from cachectl.formats import KINDS, TUNING_KINDS
from cachectl.formats.candidates import CANDIDATE_OF, NEEDED
from cachectl.formats.spec import Role
from cachectl.hooks.explain.definitions import VALUES
from cachectl.hooks.serve import hook_store
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.request import Place, Request
from cachectl.hooks.session import session
from cachectl.model.entry import ALIAS, NEEDS_HOOKS, PROGRAM_ID, Entry

T = TypeVar("T")

_ENTRY = "_cachectl_entry"
_CANDIDATE_AT = "_cachectl_candidate_at"  # a candidate's place, until the program first needs that kernel


def record_hit(request: Request, entry: Entry | None, place: Place | None = None, **facts: Any) -> None:
    """`place` is where it was found, if that may be another than the first."""
    if _log_key(request) in session.logged_entries:  # a launcher is looked up for every kernel that shares it
        return
    session.logged_entries.add(_log_key(request))
    cost = {"build_seconds": entry.build_seconds, "built_for": entry.fact("built_for")} if entry else {}
    session.log(
        "hit",
        **request.fields(),
        **cost,
        candidate=request.is_candidate,
        seconds=round(request.proof_seconds, 4),
    )
    if entry:
        with session.warn_on_failure():
            _warn_of_other_gpu(request, entry)
            _record_use_of(request, place or request.places[0], entry, facts)


def record_build(request: Request, overrules: bool = False, **facts: Any) -> None:
    """`overrules`: the entry corrects an earlier version, and so must also replace the remote's."""
    if request.id:
        session.logged_entries.add(_log_key(request))
        sweep = context.sweep  # only a first sweep has a cause, and its build time includes this one's
        cost = {
            "build_seconds": request.build_seconds,
            "built_for": request.enclosing_build or (sweep and sweep.cause and sweep.tuning_id),
        }
        program = {} if PROGRAM_ID in facts else _program_facts(request)
        with session.warn_on_failure():
            program |= {ALIAS: alias} if (alias := request.alias()) else {}
        seen = {**request.facts_from_remote, **program, **cost, **facts}
        record_origin(request, request.places[0], seen, overrules or request.overrules_remote)


def _program_facts(request: Request) -> dict[str, Any]:
    facts = {PROGRAM_ID: request.program_id(), NEEDS_HOOKS: request.needs_hooks}
    return {name: value for name, value in facts.items() if value}


def record_use(request: Request, place: Place, built_at: float | None = None) -> None:
    """For a further entry that the request has used, such as a kernel's device binary.

    If another entry's build wrote this one, `built_at` is the time of that build. Without it, a remote would
    take the entry for a copy of one that it withdrew earlier.
    """
    with session.warn_on_failure():
        if entry := hook_store.find(place):
            is_newer = (built_at or 0) > (entry.built_at or 0)
            _record_use_of(request, place, entry, {"built_at": built_at} if is_newer else {})


def record_origin(request: Request, place: Place, facts: dict[str, Any], overrules: bool) -> None:
    """Only the process that built an entry knows its compiler and GPU, so a hit never records those."""
    with session.warn_on_failure():
        if entry := hook_store.find(place):
            gpu = request.gpu()
            origin = request.traits() | ({"gpu": gpu.name, "sm_count": gpu.sm_count} if gpu else {})
            seen = origin | {"built_at": time.time()} | facts
            seen |= request.name_facts(entry.kind) | _purpose(request)
            hook_store.record_facts(place.cache, entry, _new_facts(entry, seen))
            hook_store.record_checksums(place, entry)
            _log_for_push(place, entry.with_facts(seen), overrules or bool(request.outdated))


def _log_for_push(place: Place, entry: Entry, overrules: bool = False) -> None:
    if session.project.push_to and not session.has_met_debugging_switch:
        where = {"cache": place.cache.path, "file": place.cache.file, "key": place.key}
        session.log("stored", kind=entry.kind, **where, program=entry.program_id, overrules=overrules)


def labelled(kernel: T, request: Request) -> T:
    """Store the entry's id on the kernel. A framework may serve it again from memory, without a request."""
    if request.id:
        with suppress(AttributeError):
            setattr(kernel, _ENTRY, request.id)
            setattr(kernel, _CANDIDATE_AT, request.places if request.is_candidate else None)
    return kernel


def id_of(kernel: object) -> str | None:
    return getattr(kernel, _ENTRY, None)


def record_needed(kernel: object) -> None:
    if session.settings.modes and (entry := id_of(kernel)):
        session.log("needed", id=entry)
        _keep_candidate(kernel)


def _keep_candidate(kernel: object) -> None:
    """Record that this candidate is no dead weight, since it has won or the program has asked for it."""
    if places := getattr(kernel, _CANDIDATE_AT, None):
        with session.warn_on_failure():
            setattr(kernel, _CANDIDATE_AT, None)
            for place in places:
                if entry := hook_store.find(place):
                    hook_store.record_facts(place.cache, entry, _new_facts(entry, {NEEDED: True}))


def _purpose(request: Request) -> dict[str, Any]:
    """The facts by which `prune --losers` tells a losing candidate from a kernel that a warm start needs."""
    if KINDS[request.kind].role != Role.KERNEL:
        return {}
    sweep = request.sweep
    return {CANDIDATE_OF: sweep.tuning_id} if sweep and sweep.stored else {NEEDED: True}


def _record_use_of(request: Request, place: Place, entry: Entry, facts: dict[str, Any]) -> None:
    seen = facts | request.name_facts(entry.kind)
    # A kernel that was built without hooks may have had other users, so a sweep's hit does not make it a loser.
    if entry.fact(CANDIDATE_OF) or not request.is_candidate:
        seen |= _purpose(request)
    if request.function and not entry.fact("functions"):
        # They explain a later miss. Constants are left out, since a hit need not have compared them.
        seen |= {name: value for name, value in request.source_traits().items() if name != VALUES}
    _log_for_push(place, entry)
    hook_store.record_facts(place.cache, entry, _new_facts(entry, seen))


def _new_facts(entry: Entry, seen: dict[str, Any]) -> dict[str, Any]:
    """The facts that the entry does not have yet, and the time and run of this use."""
    known = (entry.facts or {}) | {"function": entry.function, "arguments": entry.arguments}
    news = {name: value for name, value in seen.items() if known.get(name) != value}
    return news | {"last_used": time.time(), "used_in": session.run}


def _log_key(request: Request) -> tuple[str | None, bool]:
    return request.id, request.is_candidate


def _warn_of_other_gpu(request: Request, entry: Entry) -> None:
    """No key holds the GPU model."""
    gpu = request.gpu() if entry.gpu and request.kind in TUNING_KINDS else None
    if gpu and not gpu.is_called(entry.gpu):
        session.warn(
            "other GPU",
            f"{request.label} was tuned on {entry.gpu}, and this is {gpu.name}; "
            "give each model its own CACHECTL_ROOT, or run mode validate",
        )
