"""Mode `replay`: winners from an earlier state, pinned in memory, and with `validate` also timed."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, Protocol

from cachectl.errors import NoMatch
from cachectl.formats.base.format import Foreign, Unreadable
from cachectl.formats.base.records import decode
from cachectl.formats.recorded.format import FORMAT as RECORDED
from cachectl.formats.recorded.format import Recorded, config_in
from cachectl.hooks.explain import Cause
from cachectl.hooks.replay.known_tunings import KnownTunings, Named, Pin, before_this_run, is_current_op
from cachectl.hooks.replay.recording import op_file
from cachectl.hooks.serve import misses
from cachectl.hooks.serve.choices import log_pinned_choice
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.tuning import Tuning, Winner, is_candidate_failure
from cachectl.hooks.session import session, summary
from cachectl.hooks.timing.validation import UNTIMED, time_pinned
from cachectl.model.entry import Entry
from cachectl.runs.settings import LEGACY_REPLAY, Settings, current_op
from cachectl.store.locations import Locations
from cachectl.util.filesystem import list_directory, read_file

MARKER = "AUTOTUNE_REPLAY_FALLBACK"


class Pinnable(Named, Protocol):
    """The part of a `Tuning` that a replay needs."""

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]: ...

    def prepare(self, winner: Winner) -> Winner: ...


class Pinned(NamedTuple):
    decoded: Winner
    prepared: Winner
    source: Entry


def _fallback_after(step: str, error: BaseException) -> Cause:
    return Cause(f"{step}_{type(error).__name__}", summary(error))


class Pins:
    """One source, read once."""

    def __init__(self, source: str, is_state: bool) -> None:
        self._source = source
        self._known = KnownTunings()
        self._failure: Cause | None = None  # why a part of the source, or all of it, is missing here
        try:
            is_path = "/" in source and "://" not in source and not source.startswith("run:")
            if is_state and not source.endswith(RECORDED.suffix) and (os.path.exists(source) or not is_path):
                self._known.add_entries(_entries_in(source))
            else:
                self._add_files(source)
        except (FileNotFoundError, NoMatch):
            self._failure = Cause("record_missing", f"there is nothing at {self._shown}")
        except Exception as error:
            self._failure = _fallback_after("load", error)

    @property
    def _shown(self) -> str:
        return "CACHECTL_REPLAY" if "://" in self._source else self._source  # a URL may hold a token

    def _add_files(self, path: str) -> None:
        files = [path]
        if os.path.isdir(path):
            children = (child for child in list_directory(path) if child.is_file())
            files = sorted(child.path for child in children if child.name.endswith(RECORDED.suffix))
        ours = [self._add_file(file) for file in sorted(files, key=is_current_op)]  # the last one wins
        if not any(ours):
            raise FileNotFoundError(path)

    def _add_file(self, path: str) -> bool:
        """False for another tool's file. One that cannot be read costs only the winners that it holds."""
        try:
            records = RECORDED.parse(decode(read_file(path)))
        except Foreign:
            return False
        except (Unreadable, PermissionError) as error:
            reason = _fallback_after("load", error.__context__ or error).reason
            self._failure = Cause(reason, f"{path} {error}")
            return True
        for record in records:
            self._known.records[record[0], record[1]] = Pin(record[2], RECORDED.make_entry(path, record)[0])
        return True

    def digest(self, prefix: str) -> str:
        return self._known.digest(prefix)

    def find(self, tuning: Named, entry_id: str | None = None) -> Pin | Cause:
        """The pin, or why the replay must fall back to tuning.

        `entry_id` is for a tuning whose key covers its program, so that an entry needs no facts to be matched.
        """
        recorded = self._known.recorded(tuning)
        stored = next(iter(self._known.stored(tuning)), None) or self._known.with_id(entry_id)
        if recorded and stored and recorded.entry.config != stored.config:
            session.warn(
                "two winners",
                f"{self._shown} has a record and a stored tuning of {tuning.request.label} that differ; "
                "records come first",
            )
        if pin := recorded or (stored and Pin.of(stored)) or self._known.held(tuning.name):
            return pin
        return self._failure or Cause(
            "key_missing", f"{self._shown} has no {tuning.name.key} of {tuning.name.kernel}"
        )


def _entries_in(state: str) -> list[Entry]:
    from cachectl.api import Store  # slow to import, and files of recorded configs do not need it

    return Store().ls(state=before_this_run(state))


def pinned_winner(tuning: Tuning) -> Winner | None:
    found = apply_pin(tuning, pins_for_now().find(tuning))
    if isinstance(found, Cause):
        report_fallback(tuning.request, found)
        return None
    config, winner, source = found
    report_pinned(tuning.request, source)
    timing = UNTIMED
    if "validate" in session.settings.modes:
        timing = time_pinned(tuning, config)
        winner = tuning.prepare(config)  # a sweep may leave its own times on the kernel
    log_pinned_choice(tuning, winner._replace(latency_ms=timing.latency_ms), timing.conditions)
    return winner


def report_pinned(request: Request, source: Entry) -> None:
    session.log("pinned", **request.fields() | {"id": source.id})


def report_fallback(request: Request, cause: Cause) -> None:
    strict, fields = session.settings.strict, request.fields() | {"kind": Recorded.file_kind, "id": None}
    session.log("fallback", **fields, **cause.fields(), refused=strict)
    with suppress(OSError, ValueError):
        print(f"{MARKER} reason={cause.reason}", flush=True)
    if strict:
        raise misses.refusal(request, "tuned instead of replayed", cause)


def apply_pin(tuning: Pinnable, found: Pin | Cause) -> Pinned | Cause:
    if isinstance(found, Cause):
        return found
    try:
        config, is_candidate = tuning.decode(config_in({**found.record, "kwargs": found.record["kwargs"]}))
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        return _fallback_after("deserialize", error)
    config = config._replace(latency_ms=found.entry.latency_ms, reference_ms=found.reference_ms)
    try:
        winner = tuning.prepare(config)
    except Exception as error:
        if not is_candidate_failure(error):
            raise
        return _fallback_after("compile", error)
    if not is_candidate:  # the kernel's author has removed this config, and with it its `pre_hook`
        return Cause("deserialize_NotACandidate", f"{winner.config} is not among the configs")
    return Pinned(config, winner, found.entry)


def pins_for_now() -> Pins:
    recorded, state = Locations.resolve().cache("recorded"), os.environ.get("CACHECTL_REPLAY")
    source = state or (op_file(recorded) if current_op() or os.environ.get(LEGACY_REPLAY) else recorded.path)
    return _read_pins(source, bool(state), session.settings, current_op())


@cache
def _read_pins(source: str, is_state: bool, settings: Settings, op: str | None) -> Pins:
    """The last two arguments are only keys: a new `install` or another op reads the source again."""
    return Pins(source, is_state)
