"""Mode `replay`: winners from an earlier state, pinned in memory."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from cachectl.entry import EVIDENCE_KINDS, TUNING_KINDS, Entry, entry_id
from cachectl.errors import NoMatch
from cachectl.filesystem import list_directory, read_file
from cachectl.formats.base import flat_config
from cachectl.formats.recorded import Recorded
from cachectl.formats.records import decode
from cachectl.hooks import shelf, tracking
from cachectl.hooks.patching import is_theirs
from cachectl.hooks.recording import op_file
from cachectl.hooks.session import StrictMiss, session, summary
from cachectl.hooks.settings import LEGACY_REPLAY, current_op
from cachectl.hooks.tuner import Tuning, Winner
from cachectl.hooks.work import Cause
from cachectl.locations import Locations

MARKER = "AUTOTUNE_REPLAY_FALLBACK"


class NotACandidate(Exception):
    """The recorded winner has left the kernel's list of configs."""


class Fallback(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.cause = Cause(reason, detail)

    @classmethod
    def after(cls, step: str, error: Exception) -> Fallback:
        return cls(f"{step}_{type(error).__name__}", summary(error))


def pin(tuning: Tuning) -> Winner | None:
    try:
        winner, source = _pinned(tuning)
    except Fallback as fallback:
        work, strict = tuning.work, session.settings.strict
        fields = work.fields() | {"kind": "recorded-config", "id": None}
        session.log("fallback", **fields, **fallback.cause._asdict(), refused=strict)
        with suppress(OSError, ValueError):
            print(f"{MARKER} reason={fallback.cause.reason}", flush=True)
        if strict:
            raise tracking.refusal(work, "tuned instead of replayed", fallback.cause) from None
        return None
    session.log("pinned", **tuning.work.fields() | {"id": source})
    return winner


def _pinned(tuning: Tuning) -> tuple[Winner, str]:
    record, source = _pins().find(tuning)
    try:
        winner, is_candidate = tuning.decode(flat_config({**record, "kwargs": record["kwargs"]}))
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        raise Fallback.after("deserialize", error) from None
    try:
        winner = tuning.prepare(winner)
    except Exception as error:
        if isinstance(error, StrictMiss) or not is_theirs(error):
            raise
        raise Fallback.after("compile", error) from None
    if not is_candidate:  # its author took it out, and its `pre_hook` is lost with it
        raise Fallback.after("deserialize", NotACandidate(f"{winner.config} is not among the configs"))
    return winner, source


class Pins:
    """One source, read once."""

    def __init__(self, source: str, is_state: bool) -> None:
        self._source = source
        self._records: dict[tuple[str, str], tuple[Any, str]] = {}
        self._tunings: dict[tuple[str | None, ...], list[Entry]] = {}
        self._failure: Fallback | None = None
        try:
            is_path = "/" in source and "://" not in source
            if is_state and not source.endswith(Recorded.suffix) and (os.path.exists(source) or not is_path):
                self._add_entries(shelf.entries_in(source))
            else:
                self._add_files(source)
        except (FileNotFoundError, NoMatch):
            self._failure = Fallback("record_missing", f"there is nothing at {_shown(source)}")
        except Exception as error:
            self._failure = Fallback.after("load", error)

    def _add_files(self, path: str) -> None:
        files = [path]
        if os.path.isdir(path):
            files = sorted(c.path for c in list_directory(path) if c.name.endswith(Recorded.suffix))
        if not files:
            raise FileNotFoundError(path)
        for file in sorted(files, key=_is_current_op):  # the last one wins
            for kernel, configs in json.loads(decode(read_file(file))).items():
                for key, record in configs.items():
                    place = f"{os.path.basename(file)}/{kernel}/{key}"
                    self._records[kernel, key] = record, entry_id(Recorded.file_kind, place)

    def _add_entries(self, entries: Iterable[Entry]) -> None:
        usable = [e for e in entries if e.kind in TUNING_KINDS - EVIDENCE_KINDS and e.config is not None]
        for entry in sorted(usable, key=lambda each: _is_current_op(each.key.partition("/")[0])):
            if entry.kind == Recorded.file_kind:
                kernel, _, key = entry.key.partition("/")[2].partition("/")
                self._records[kernel, key] = {"kwargs": entry.config}, entry.id
            else:
                name = entry.fact("replay") or (entry.kind, entry.name, entry.signature)
                self._tunings.setdefault(tuple(name), []).append(entry)

    def find(self, tuning: Tuning) -> tuple[Any, str]:
        """The record, and the id of the entry it comes from."""
        if self._failure:
            raise self._failure.with_traceback(None)
        name = (tuning.kernel_id, tuning.record_key)
        record, stored = self._records.get(name), self._stored(tuning)
        if record and stored and record[0] != {"kwargs": stored.config}:
            session.warn(
                "two winners",
                f"{_shown(self._source)} has a record and a stored tuning of {tuning.work.label} that differ; "
                "records come first",
            )
        if record:
            return record
        if stored:
            return {"kwargs": stored.config}, stored.id
        raise Fallback("key_missing", f"{_shown(self._source)} has no {tuning.record_key} of {name[0]}")

    def _stored(self, tuning: Tuning) -> Entry | None:
        """A state may hold the tuning for several GPUs, compilers and versions of the source."""
        work, found = tuning.work, self._tunings.get((tuning.kernel_id, tuning.record_key), [])
        if tuning.signature is not None:  # made without hooks
            found = found + self._tunings.get((work.kind, work.name, tuning.signature), [])
        gpu = work.gpu() if found else None

        def preference(entry: Entry) -> tuple[bool, float, str]:
            return bool(gpu and gpu.is_called(entry.gpu)), entry.last_used or entry.created or 0, entry.id

        return max(found, key=preference, default=None)


def _is_current_op(path: str) -> bool:
    return os.path.basename(path) == f"{current_op() or 'default'}.json"


def _shown(source: str) -> str:
    return "CACHECTL_REPLAY" if "://" in source else source  # a URL may hold a token


_loaded: dict[tuple[object, ...], Pins] = {}


def _pins() -> Pins:
    cache, state = Locations.resolve().cache("recorded"), os.environ.get("CACHECTL_REPLAY")
    source = state or (op_file(cache) if current_op() or os.environ.get(LEGACY_REPLAY) else cache.path)
    key = (session.settings, source, current_op())  # a new install reads it anew
    if key not in _loaded:
        _loaded[key] = Pins(source, bool(state))
    return _loaded[key]
