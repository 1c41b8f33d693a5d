"""Serving a tuning. What replays, records or times is imported only by a job that does so."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from cachectl.formats.candidates import UNTIMED
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.serve import schedule, tracking
from cachectl.hooks.serve.choices import log_choice
from cachectl.hooks.serve.context import SharedWork, within
from cachectl.hooks.serve.request import Place
from cachectl.hooks.serve.serving import find_proved, load_or_bypass, serve
from cachectl.hooks.serve.tuning import Tuning, Winner, is_candidate_failure
from cachectl.hooks.session import session, summary
from cachectl.model.entry import PROGRAM_ID, SEEN_WITHDRAWALS, Entry, entry_id

_PROGRAMS = "candidate_programs"  # a fact


def serve_tuning(tuning: Tuning) -> Winner:
    """The config that a kernel runs with: pinned by a replay, stored, or tuned once for all who wait."""
    request, modes = tuning.request, session.settings.modes
    if "replay" in modes:
        from cachectl.hooks.replay.pinning import pinned_winner

        if pinned := pinned_winner(tuning):
            return pinned

    stored, conditions = None, None
    request.alias, request.is_equivalent = partial(_alias, tuning), partial(_has_same_candidates, tuning)

    def load() -> Winner | None:
        nonlocal stored
        stored = _look_up(tuning)
        return _use(tuning, stored)

    def is_missing() -> bool:
        return stored is None or bool(request.outdated)

    with (
        within(shared_work=SharedWork()),
        serve(request, load, may_fetch=is_missing, timings=tuning.timing_entries) as winner,
    ):
        if winner is None:
            winner, conditions = _measure(tuning, stored)

    log_choice(tuning, winner, conditions)
    if "record" in modes:
        from cachectl.hooks.replay.recording import record_winner

        record_winner(
            request, tuning.name, winner, tuning.record_of(winner), _sweep_facts(tuning, conditions)
        )
    return winner


def _alias(tuning: Tuning) -> str:
    request, gpu = tuning.request, tuning.request.gpu()
    return short_hash(
        request.name_facts(request.kind).get("call"), gpu and gpu.name, tuning.key_without_source()
    )


def _has_same_candidates(tuning: Tuning, entry: Entry) -> bool:
    """An edit may have made a loser faster. If the text has only moved, the winner's proof is enough."""
    return tuning.request.has_text_of(entry) or entry.fact(_PROGRAMS) == short_hash(
        tuning.candidate_programs()
    )


class _Stored(NamedTuple):
    winner: Winner
    place: Place
    entry: Entry | None  # None where cachectl cannot read the cache, such as a database server


def _look_up(tuning: Tuning) -> _Stored | None:
    request = tuning.request
    if request.not_cacheable:
        return None
    place, entry = find_proved(request)
    tuning.stored_entry = entry
    config, latency = (entry.config, entry.latency_ms) if entry else (None, None)
    if request.outdated or (config and not request.damage and schedule.is_due(request, entry)):
        # Do not load the library yet. The loader caches by path, so this process would keep the old code
        # after the file has been replaced.
        return _Stored(Winner({"kwargs": config or {}}, latency, None), place, entry)
    winner = None if request.damage else load_or_bypass(request, tuning.load)
    if winner is None:
        return None
    return _Stored(winner._replace(latency_ms=winner.latency_ms or latency), place, entry)


def _use(tuning: Tuning, stored: _Stored | None) -> Winner | None:
    """The stored winner, ready to launch. None if there is a reason to measure."""
    request = tuning.request
    if stored is None or request.outdated or schedule.is_due(request, stored.entry):
        return None
    try:
        winner = tuning.prepare(stored.winner)
    except Exception as error:
        if not is_candidate_failure(error):
            raise
        request.damage = f"its winner no longer compiles ({summary(error)})"
        return None
    _record_hit(tuning, winner, stored)
    if "record" in session.settings.modes and stored.entry and stored.entry.fact(schedule.PROVISIONAL):
        schedule.leave_for_serial_phase("it has recorded a winner that is not validated yet")
    return winner


def _measure(tuning: Tuning, stored: _Stored | None) -> tuple[Winner, dict[str, Any] | None]:
    """The winner after a validation or a sweep, ready to launch, and the facts of that if it was saved."""
    from cachectl.hooks.timing.first_sweep import tune
    from cachectl.hooks.timing.validation import validate

    if stored and not tuning.request.is_entry_unusable:
        winner, conditions = validate(tuning, stored.winner)
        if conditions is None:
            _record_hit(tuning, winner, stored)
    else:
        winner, conditions = tune(tuning, stored and stored.place)
    if conditions is not None:
        _record_tuning(tuning, winner, conditions)
    return tuning.prepare(winner), conditions


def _sweep_facts(tuning: Tuning, conditions: dict[str, Any] | None) -> dict[str, Any]:
    """With these, `CACHECTL_FROM` can start from a recorded config, also of a tuning that is never stored."""
    if conditions is None:
        return {}
    return tuning.timings_fact() | {name: conditions[name] for name in ("shortlisted", UNTIMED)}


def _record_tuning(tuning: Tuning, winner: Winner, conditions: dict[str, Any]) -> None:
    request, old = tuning.request, tuning.stored_entry
    is_corrected = bool(old and old.config != winner.config and conditions.get("validated"))
    kept: dict[str, Any] = {}
    if old and request.build_seconds is None:  # a validation, which may have reused the old compiled code
        kept = {
            name: value
            for name in (PROGRAM_ID, _PROGRAMS, SEEN_WITHDRAWALS)
            if (value := old.fact(name)) is not None
        }
        kept["built_at"] = old.built_at or old.created
    cost = {"build_seconds": old.build_seconds} if old and kept else {}
    facts = _winner_facts(tuning, winner)
    # After a full sweep the programs are at hand. After any other, some would have to be traced.
    if request.id and not (conditions["shortlisted"] or _PROGRAMS in kept):
        with session.warn_on_failure():
            facts[_PROGRAMS] = short_hash(tuning.candidate_programs())
    tracking.record_build(request, is_corrected, **facts | conditions | kept | cost)
    record_timings_built(
        tuning, conditions | {n: v for n, v in kept.items() if n not in (PROGRAM_ID, _PROGRAMS)}, is_corrected
    )


def _record_hit(tuning: Tuning, winner: Winner, stored: _Stored) -> None:
    tracking.record_hit(tuning.request, stored.entry, stored.place, **_winner_facts(tuning, winner))
    record_timings_used(tuning)


def record_timings_built(tuning: Tuning, conditions: dict[str, Any], overrules: bool = False) -> None:
    with session.warn_on_failure():
        for kind, place in tuning.timing_entries():
            session.log("needed", id=entry_id(kind, place.key))
            tracking.record_origin(tuning.request, place, conditions, overrules)


def record_timings_used(tuning: Tuning) -> None:
    with session.warn_on_failure():
        for kind, place in tuning.timing_entries():
            session.log("needed", id=entry_id(kind, place.key))
            tracking.record_use(tuning.request, place)


def _winner_facts(tuning: Tuning, winner: Winner) -> dict[str, Any]:
    """With the fact `replay`, any state that holds the entry can be replayed."""
    return {"replay": [tuning.name.kernel, tuning.name.key]} | tuning.facts_of(winner)
