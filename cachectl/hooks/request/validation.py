"""Mode `validate`: timing a stored tuning again on a quiet GPU, and replacing a winner that is beaten."""

from __future__ import annotations

import time
from typing import Any

from cachectl.entry import Entry
from cachectl.hooks.request.context import Sweep, within
from cachectl.hooks.request.hook_store import hook_store
from cachectl.hooks.request.request import Request
from cachectl.hooks.request.texts import call_text
from cachectl.hooks.request.tuning import Tuning, Winner
from cachectl.hooks.session import session


def is_due(request: Request, entry: Entry | None) -> bool:
    if "validate" not in session.settings.modes:
        return False
    if entry is None or not entry.fact("measured_in"):
        return True
    here = request.gpu()
    done = entry.fact("measured_in") == session.run or (
        session.settings.only_pending and not entry.fact("contended")
    )
    return not done or bool(here and entry.gpu and not here.is_called(entry.gpu))


def validate(tuning: Tuning, stored: Winner) -> tuple[Winner, bool]:
    """The winner to use from now on, and whether it was saved."""
    request, started = tuning.request, time.monotonic()
    with within(sweep=Sweep(request.kernel, None, stored=True)):
        best = tuning.sweep(store=False)
        incumbent = best if best.config == stored.config else tuning.time_again(stored)
    if best.latency_ms is None:
        session.warn("all failed", f"no candidate of {request.label} could be timed; it is left as it was")
        return tuning.load() or best, False
    within_noise = best.latency_ms * (1 + session.settings.noise)
    if incumbent and incumbent.latency_ms is not None and incumbent.latency_ms <= within_noise:
        best = incumbent
    if not replace_winner("validate", tuning, best):
        return best, False
    outcome = {"old": stored.to_json(), "new": best.to_json(), "corrected": best is not incumbent}
    session.log("validated", **request.fields(), **outcome, seconds=round(time.monotonic() - started, 3))
    if best is not incumbent:
        change = " -> ".join(
            f"{call_text((), w.config)} at {w.latency_ms or 0:.4g} ms" for w in (stored, best)
        )
        session.say(f"corrected {request.label}: {change}")
    return best, True


def replace_winner(operation: str, tuning: Tuning, winner: Winner) -> bool:
    """False, after a warning, if the cache could not be changed."""
    with session.warn_on_failure():
        hook_store.replace(operation, tuning.request, tuning.files(winner))
        return True
    return False


def conditions(tuning: Tuning, is_quiet: bool | None) -> dict[str, Any]:
    """The facts that say how far a new timing can be trusted. `is_quiet` is None outside a validation."""
    facts: dict[str, Any] = {"contended": None, "validated": None, "measured_in": None}
    if is_quiet is not None:
        facts = {
            "contended": not is_quiet,
            "validated": is_quiet and tuning.checked,
            "measured_in": session.run,
        }
    elif "warmup" in session.settings.modes:
        facts |= {"contended": True, "validated": False}
    return facts if tuning.checked else facts | {"checked": False, "validated": False}
