"""Mode `replay`: winners from an earlier state, pinned in memory."""

from __future__ import annotations

import os
from contextlib import suppress

from cachectl.formats.recorded.format import config_in
from cachectl.hooks import tracking
from cachectl.hooks.patching import is_theirs
from cachectl.hooks.pins import Fallback, Pins
from cachectl.hooks.recording import op_file
from cachectl.hooks.session import StrictMiss, session
from cachectl.hooks.tuner import Tuning, Winner
from cachectl.locations import Locations
from cachectl.runs.settings import LEGACY_REPLAY, current_op

MARKER = "AUTOTUNE_REPLAY_FALLBACK"


class NotACandidate(Exception):
    """The recorded winner has left the kernel's list of configs."""


def pin(tuning: Tuning) -> Winner | None:
    try:
        winner, source = _pinned(tuning)
    except Fallback as fallback:
        work, strict = tuning.work, session.settings.strict
        fields = work.fields() | {"kind": "recorded-config", "id": None}
        session.log("fallback", **fields, **fallback.cause.fields(), refused=strict)
        with suppress(OSError, ValueError):
            print(f"{MARKER} reason={fallback.cause.reason}", flush=True)
        if strict:
            raise tracking.refusal(work, "tuned instead of replayed", fallback.cause) from None
        return None
    session.log("pinned", **tuning.work.fields() | {"id": source})
    return winner


def _pinned(tuning: Tuning) -> tuple[Winner, str]:
    found = _pins().find(tuning)
    try:
        winner, is_candidate = tuning.decode(config_in({**found.record, "kwargs": found.record["kwargs"]}))
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        raise Fallback.after("deserialize", error) from None
    try:
        winner = tuning.prepare(
            winner._replace(latency_ms=found.entry.latency_ms, reference_ms=found.reference_ms)
        )
    except Exception as error:
        if isinstance(error, StrictMiss) or not is_theirs(error):
            raise
        raise Fallback.after("compile", error) from None
    if not is_candidate:  # its author took it out, and its `pre_hook` is lost with it
        raise Fallback.after("deserialize", NotACandidate(f"{winner.config} is not among the configs"))
    return winner, found.entry.id


_loaded: dict[tuple[object, ...], Pins] = {}


def _pins() -> Pins:
    cache, state = Locations.resolve().cache("recorded"), os.environ.get("CACHECTL_REPLAY")
    source = state or (op_file(cache) if current_op() or os.environ.get(LEGACY_REPLAY) else cache.path)
    key = (session.settings, source, current_op())  # a new install reads it anew
    if key not in _loaded:
        _loaded[key] = Pins(source, bool(state))
    return _loaded[key]
