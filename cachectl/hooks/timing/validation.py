"""Validation: racing a tuning's candidates on a quiet GPU, and replacing a stored winner that is beaten."""

from __future__ import annotations

import os
import time
from typing import Any, NamedTuple

from cachectl.entry import Entry, measured
from cachectl.formats.candidates import UNTIMED
from cachectl.hooks.patching import is_framework_error
from cachectl.hooks.request.context import Sweep, within
from cachectl.hooks.request.hook_store import hook_store
from cachectl.hooks.request.request import Request
from cachectl.hooks.request.texts import call_text
from cachectl.hooks.request.tuning import Tuning, Winner
from cachectl.hooks.session import StrictMiss, session, summary
from cachectl.hooks.timing import quiet
from cachectl.hooks.timing.race import race
from cachectl.hooks.timing.shortlist import config_id, untimed_in
from cachectl.runs.settings import GPU_TURNS


class Measurement(NamedTuple):
    """The outcome of a sweep. Only a validation has more than the winner."""

    winner: Winner
    activity: quiet.Activity | None = None
    incumbent_ms: float | None = None  # the earlier winner's latency now; None if it failed
    seconds: float = 0  # for which the GPU was reserved


def is_on() -> bool:
    """A warm-up's parallel phase validates too, if its workers take turns on the GPU."""
    return "validate" in session.settings.modes or _is_parallel_phase()


def _is_parallel_phase() -> bool:
    return "warmup" in session.settings.modes and bool(os.environ.get(GPU_TURNS))


def _this_phase() -> str:
    return f"{session.run} (parallel)" if _is_parallel_phase() else session.run


def is_due(request: Request, entry: Entry | None) -> bool:
    if not is_on():
        return False
    if entry is None or not entry.fact("measured_in") or _is_from_another_model(request, entry):
        return True
    if entry.fact("measured_in") == _this_phase():
        return False
    if str(entry.fact("measured_in")).endswith(" (parallel)"):
        return True  # the GPU was not known to be quiet, or the fact would name only the run
    is_settled = session.settings.only_pending and not entry.fact("contended")
    return not (is_settled or entry.fact("measured_in") == session.run)


def _is_from_another_model(request: Request, entry: Entry) -> bool:
    here = request.gpu()
    return bool(here and entry.gpu and not here.is_called(entry.gpu))


def measure(tuning: Tuning, candidates: list[Winner], incumbent: dict[str, Any] | None) -> Measurement:
    """Compile first, so that the GPU is reserved only for the timing. `incumbent` is the config to beat."""
    tuning.compile(candidates)
    with quiet.reserved(tuning.request.gpu()) as activity:
        started = time.monotonic()
        chosen = tuning.sweep(candidates, reuse=False, precise=True)
        if chosen.latency_ms is None:
            return Measurement(chosen, activity)
        timed = tuning.timed()
        first_round = {at: each.latency_ms for at, each in enumerate(timed) if each.latency_ms is not None}
        defender = next((at for at in first_round if timed[at].config == incumbent), None)
        if chosen.latency_ms > min(first_round.values()):  # the tuner's own policy ruled faster ones out
            first_round = {
                at: ms
                for at, ms in first_round.items()
                if at == defender or timed[at].config == chosen.config
            }
        result = race(first_round, lambda at: _time_once(tuning, timed[at]), defender, session.settings.noise)
        latencies = [measured(result.latencies.get(at, each.latency_ms)) for at, each in enumerate(timed)]
        winner = tuning.adopt(result.winner, latencies)
        incumbent_ms = None if defender is None else latencies[defender]
        return Measurement(winner, activity, incumbent_ms, time.monotonic() - started)


def _time_once(tuning: Tuning, candidate: Winner) -> float | None:
    try:
        return tuning.time(candidate)
    except Exception as error:
        if not is_candidate_failure(error):
            raise
        return None


def is_candidate_failure(error: Exception) -> bool:
    return is_framework_error(error) and not isinstance(error, StrictMiss)


def validate(tuning: Tuning, stored: Winner) -> tuple[Winner, dict[str, Any] | None]:
    """The winner to use from now on, and the facts to record if it was saved."""
    request, entry, started = tuning.request, tuning.stored_entry, time.monotonic()
    # Only a full validation tries the candidates that were left out, or that failed to compile.
    earlier = entry if session.settings.only_pending else None
    skipped = set(untimed_in(earlier)) if earlier else set()
    candidates = [each for each in tuning.to_sweep() if config_id(each.config) not in skipped]
    incumbent = tuning.decode(stored.config)[0].config
    try:
        with within(sweep=Sweep(request.kernel, None, stored=True)):
            found = measure(tuning, candidates, incumbent)
    except Exception as error:
        if not is_candidate_failure(error) or (kept := tuning.load()) is None:
            raise
        session.warn(
            "all failed", f"{request.label} could not be timed ({summary(error)}); it is left as it was"
        )
        _leave_for_serial_phase()
        return kept, None

    winner = found.winner
    report_activity(found)
    if winner.latency_ms is None:
        session.warn("all failed", f"no candidate of {request.label} could be timed; it is left as it was")
        return tuning.load() or winner, None
    if _was_timed_better(tuning, found):
        return tuning.load() or winner, None
    if not replace_winner("validate", tuning, winner):
        return winner, None
    old = stored._replace(latency_ms=found.incumbent_ms)
    log_validation(
        request, old, found, winner.config != incumbent, time.monotonic() - started, stored.latency_ms
    )
    is_shortlisted = bool(earlier and earlier.fact("shortlisted"))
    return winner, conditions(tuning, found, skipped, is_shortlisted)


def _was_timed_better(tuning: Tuning, found: Measurement) -> bool:
    """Timings from a busy GPU never overrule those from a quiet one of the same model."""
    entry, is_busy = tuning.stored_entry, found.activity and found.activity.is_quiet is False
    was_quiet = (
        entry and entry.fact("contended") is False and not _is_from_another_model(tuning.request, entry)
    )
    return bool(is_busy and was_quiet and found.incumbent_ms is not None)


def report_activity(found: Measurement) -> None:
    if found.activity is None or found.activity.is_quiet:
        return
    if _is_parallel_phase():
        _leave_for_serial_phase(found.activity.cause)
    elif found.activity.is_quiet is None:
        session.warn("unknown GPU", f"{found.activity.cause}, so timings are not marked as validated")
    else:
        advice = "so these timings validate nothing; stop it and validate again"
        session.warn("busy GPU", f"{found.activity.cause}, {advice}")


def _leave_for_serial_phase(cause: str | None = None) -> None:
    if _is_parallel_phase():
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        session.log("pending", test=test, detail=cause)


def log_validation(
    request: Request,
    old: Winner,
    found: Measurement,
    corrected: bool,
    seconds: float,
    stored_ms: float | None,
) -> None:
    new, is_quiet = found.winner, found.activity and found.activity.is_quiet
    if _is_parallel_phase() and not (is_quiet or corrected):
        return  # the serial phase will report it
    sides = {"old": old.to_json() | {"stored_latency_ms": stored_ms}, "new": new.to_json()}
    outcome = {"corrected": corrected, "quiet": is_quiet, "seconds": round(seconds, 3)}
    session.log("validated", **request.fields(), **sides, **outcome)
    if corrected:
        session.say(f"corrected {request.label}: {_described(old)} -> {_described(new)}")


def _described(winner: Winner) -> str:
    timing = "fails" if winner.latency_ms is None else f"at {winner.latency_ms:.4g} ms"
    return f"{call_text((), winner.config)} {timing}"


def replace_winner(operation: str, tuning: Tuning, winner: Winner) -> bool:
    """False, after a warning, if the cache could not be changed."""
    with session.warn_on_failure():
        hook_store.replace(operation, tuning.request, tuning.files(winner))
        return True
    return False


def conditions(tuning: Tuning, found: Measurement, skipped: set[str], is_shortlisted: bool) -> dict[str, Any]:
    """The facts that say how far a new winner can be trusted. `skipped` are the ids of untimed candidates."""
    facts: dict[str, Any] = {"contended": None, "validated": None, "measured_in": None}
    if found.activity:
        is_quiet = found.activity.is_quiet
        facts = {
            "contended": None if is_quiet is None else not is_quiet,
            "validated": is_quiet,
            "measured_in": session.run if is_quiet else _this_phase(),
        }
    elif "warmup" in session.settings.modes:
        facts |= {"contended": True, "validated": False}
    untimed = skipped | {config_id(each.config) for each in tuning.uncompilable()}
    facts |= {"shortlisted": is_shortlisted or None, UNTIMED: sorted(untimed) or None}
    return facts if tuning.checked else facts | {"checked": False, "validated": False}
