"""Settling which config a kernel runs with: pinned, stored, or tuned once for all who wait."""

from __future__ import annotations

import time
from contextlib import nullcontext
from typing import Any, NamedTuple

from cachectl.entry import Entry, entry_id
from cachectl.hooks import gpu, recording, replay, shelf, tracking
from cachectl.hooks.patching import is_theirs
from cachectl.hooks.session import StrictMiss, session, summary
from cachectl.hooks.tuner import Tuning, Winner
from cachectl.hooks.work import Place, Sweep, call_text, within


class Stored(NamedTuple):
    winner: Winner
    place: Place
    entry: Entry | None  # None where cachectl cannot read the cache, such as a database server


def settle(tuning: Tuning) -> Winner:
    modes = session.settings.modes
    if "replay" in modes and (pinned := replay.pin(tuning)):
        return pinned
    stored = _load(tuning)
    winner = _use(tuning, stored)
    if winner is None:
        on_gpu = gpu.exclusive(tuning.work.gpu()) if "validate" in modes else nullcontext(None)
        with on_gpu as quiet, shelf.key_lock(tuning.work):
            stored = _load(tuning)
            winner = _use(tuning, stored) or _measure(tuning, stored, quiet)
    if "record" in modes:
        recording.record(tuning.work, tuning.name, winner, tuning.record_of(winner))
    return winner


def _load(tuning: Tuning) -> Stored | None:
    if tuning.work.not_cacheable:
        return None
    place, entry = shelf.inspect(tuning.work)
    tuning.stored_entry = entry
    config, latency = (entry.config, entry.latency_ms) if entry else (None, None)
    if tuning.work.outdated or (config and not tuning.work.damage and _is_due(tuning, entry)):
        # Do not load the library. The loader caches by path, so this process would keep the old code.
        return Stored(Winner({"kwargs": config or {}}, latency, None), place, entry)
    winner = None if tuning.work.damage else tracking.load_or_bypass(tuning.work, tuning.load)
    if winner is None:
        return None
    return Stored(winner._replace(latency_ms=winner.latency_ms or latency), place, entry)


def _use(tuning: Tuning, stored: Stored | None) -> Winner | None:
    """The stored winner, unless there is a reason to measure."""
    if stored is None or tuning.work.outdated or _is_due(tuning, stored.entry):
        return None
    try:
        winner = tuning.prepare(stored.winner)
    except Exception as error:
        if isinstance(error, StrictMiss) or not is_theirs(error):
            raise
        tuning.work.damage = f"its winner no longer compiles ({summary(error)})"
        return None
    tracking.hit(tuning.work, stored.place, stored.entry, **_replay_facts(tuning, winner))
    note_evidence(tuning)
    return winner


def _is_due(tuning: Tuning, entry: Entry | None) -> bool:
    if "validate" not in session.settings.modes:
        return False
    if entry is None or not entry.fact("measured_in"):
        return True
    here = tuning.work.gpu()
    done = entry.fact("measured_in") == session.run or (
        session.settings.only_pending and not entry.fact("contended")
    )
    return not done or bool(here and entry.gpu and not here.is_called(entry.gpu))


def _measure(tuning: Tuning, stored: Stored | None, quiet: bool | None) -> Winner:
    work = tuning.work
    if stored and not (work.damage or work.outdated):
        winner, saved = _validate(tuning, stored)
    else:
        is_occupied = stored and stored.place == work.places[0]  # else it lies in a later, read-only root
        with (
            tracking.miss(work) as miss,
            within(sweep=Sweep(work.kernel, miss.cause, stored=not work.not_cacheable)),
        ):
            if not stored:
                shelf.set_aside_unusable(work)
            winner = tuning.sweep(store=not is_occupied)
        # The old winner goes only now that another works: the fault could have been in the call.
        saved = not is_occupied or (winner.latency_ms is not None and _replace("retune", tuning, winner))
    if saved:
        conditions = _conditions(tuning, quiet)
        tracking.made(work, **_replay_facts(tuning, winner) | conditions)
        note_evidence(tuning, conditions)
    return tuning.prepare(winner)


def _validate(tuning: Tuning, stored: Stored) -> tuple[Winner, bool]:
    started = time.monotonic()
    with within(sweep=Sweep(tuning.work.kernel, None, stored=True)):
        best = tuning.sweep(store=False)
        incumbent = best if best.config == stored.winner.config else tuning.time_again(stored.winner)
    if best.latency_ms is None:
        session.warn(
            "all failed", f"no candidate of {tuning.work.label} could be timed; it is left as it was"
        )
        return tuning.load() or best, False
    within_noise = best.latency_ms * (1 + session.settings.noise)
    if incumbent and incumbent.latency_ms is not None and incumbent.latency_ms <= within_noise:
        best = incumbent
    saved = _replace("validate", tuning, best)
    if saved:
        outcome = {"old": stored.winner.to_json(), "new": best.to_json(), "corrected": best is not incumbent}
        session.log(
            "validated", **tuning.work.fields(), **outcome, seconds=round(time.monotonic() - started, 3)
        )
        if best is not incumbent:
            change = " -> ".join(
                f"{call_text((), w.config)} at {w.latency_ms or 0:.4g} ms" for w in (stored.winner, best)
            )
            session.say(f"corrected {tuning.work.label}: {change}")
    return best, saved


def _replace(operation: str, tuning: Tuning, winner: Winner) -> bool:
    with session.bookkeeping():
        shelf.replace(operation, tuning.work, tuning.files(winner))
        return True
    return False


def _replay_facts(tuning: Tuning, winner: Winner) -> dict[str, Any]:
    """Lets any state that holds the entry be replayed."""
    return {"replay": [tuning.name.kernel, tuning.name.key]} | tuning.facts_of(winner)


def _conditions(tuning: Tuning, quiet: bool | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"contended": None, "validated": None, "measured_in": None}
    if quiet is not None:
        facts = {"contended": not quiet, "validated": quiet and tuning.checked, "measured_in": session.run}
    elif "warmup" in session.settings.modes:
        facts |= {"contended": True, "validated": False}
    return facts if tuning.checked else facts | {"checked": False, "validated": False}


def note_evidence(tuning: Tuning, facts: dict[str, Any] | None = None) -> None:
    with session.bookkeeping():
        for kind, place in tuning.evidence():
            session.log("needed", id=entry_id(kind, place.key))
            tracking.accompany(tuning.work, place, facts)
