"""The winners that mode `replay` pins: files of recorded configs, or the tunings of any state."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from cachectl.cache import Cache
from cachectl.entry import Entry, measured
from cachectl.errors import NoMatch
from cachectl.filesystem import list_directory, read_file
from cachectl.formats import TIMING_KINDS, TUNING_KINDS
from cachectl.formats.common.file_errors import Foreign, Unreadable
from cachectl.formats.common.records import decode
from cachectl.formats.recorded.format import REFERENCE, Recorded
from cachectl.hooks.request.cause import Cause
from cachectl.hooks.request.hook_store import hook_store
from cachectl.hooks.request.tuning import Tuning
from cachectl.hooks.session import session, summary
from cachectl.runs.settings import current_op
from cachectl.store.versions import last_seen


class Fallback(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        self.cause = Cause(reason, detail)

    @classmethod
    def after(cls, step: str, error: BaseException) -> Fallback:
        return cls(f"{step}_{type(error).__name__}", summary(error))


class Pin(NamedTuple):
    record: Any  # as a file of recorded configs holds it, which may be malformed
    entry: Entry

    @classmethod
    def of(cls, entry: Entry) -> Pin:
        return cls({"kwargs": entry.config}, entry)

    @property
    def reference_ms(self) -> float | None:
        return measured(self.record.get(REFERENCE, self.entry.fact(REFERENCE)))


class Pins:
    """One source, read once."""

    def __init__(self, source: str, is_state: bool) -> None:
        self._source = source
        self._records: dict[tuple[str, ...], Pin] = {}
        self._tunings: dict[tuple[str | None, ...], list[Entry]] = {}
        self._failure: Fallback | None = None  # why a part of the source, or all of it, is missing here
        try:
            is_path = "/" in source and "://" not in source
            if is_state and not source.endswith(Recorded.suffix) and (os.path.exists(source) or not is_path):
                self._add_entries(_entries_in(source))
            else:
                self._add_files(source)
        except (FileNotFoundError, NoMatch):
            self._failure = Fallback("record_missing", f"there is nothing at {self._shown}")
        except Exception as error:
            self._failure = Fallback.after("load", error)

    @property
    def _shown(self) -> str:
        return "CACHECTL_REPLAY" if "://" in self._source else self._source  # a URL may hold a token

    def _add_files(self, path: str) -> None:
        files = [path]
        if os.path.isdir(path):
            children = (child for child in list_directory(path) if child.is_file())
            files = sorted(child.path for child in children if child.name.endswith(Recorded.suffix))
        ours = [self._add_file(file) for file in sorted(files, key=_is_current_op)]  # the last one wins
        if not any(ours):
            raise FileNotFoundError(path)

    def _add_file(self, path: str) -> bool:
        """False for another tool's file. One that cannot be read costs only the winners that it holds."""
        adapter = Recorded()
        try:
            records = adapter.parse(decode(read_file(path)))
        except Foreign:
            return False
        except (Unreadable, PermissionError) as error:
            reason = Fallback.after("load", error.__context__ or error).cause.reason
            self._failure = Fallback(reason, f"{path} {error}")
            return True
        for record in records:
            self._records[record[0], record[1]] = Pin(record[2], adapter.make_entry(path, record)[0])
        return True

    def _add_entries(self, entries: Iterable[Entry]) -> None:
        usable = [e for e in entries if e.kind in TUNING_KINDS - TIMING_KINDS and e.config is not None]
        for entry in sorted(usable, key=lambda each: _is_current_op(each.key.partition("/")[0])):
            if entry.kind == Recorded.file_kind:
                kernel, _, key = entry.key.partition("/")[2].partition("/[")
                self._records[kernel, f"[{key}"] = Pin.of(entry)
            else:
                name = entry.fact("replay") or (entry.kind, entry.name, entry.signature)
                self._tunings.setdefault(tuple(name), []).append(entry)

    def find(self, tuning: Tuning) -> Pin:
        recorded, stored = self._recorded(tuning), self._stored(tuning)
        if recorded and stored and recorded.entry.config != stored.config:
            session.warn(
                "two winners",
                f"{self._shown} has a record and a stored tuning of {tuning.request.label} that differ; "
                "records come first",
            )
        if pin := recorded or (stored and Pin.of(stored)):
            return pin
        if self._failure:
            raise self._failure.with_traceback(None)
        raise Fallback("key_missing", f"{self._shown} has no {tuning.name.key} of {tuning.name.kernel}")

    def _recorded(self, tuning: Tuning) -> Pin | None:
        name = tuning.name
        for kernel in dict.fromkeys([name.with_candidates, name.kernel, name.short]):
            if pin := self._records.get((kernel, name.key)):
                entry = pin.entry
                if not entry.facts and entry.path.endswith(Recorded.suffix):
                    entry = hook_store.with_facts(
                        Cache("recorded", os.path.dirname(entry.path), "replay"), entry
                    )
                if kernel.startswith(name.kernel) or not _is_namesake(entry, tuning):
                    return pin._replace(entry=entry)
        return None

    def _stored(self, tuning: Tuning) -> Entry | None:
        """A state may hold the tuning for several GPUs, compilers and versions of the source."""
        request, name = tuning.request, tuning.name
        loosely_named = self._tunings.get((name.short, name.key), [])
        if tuning.signature is not None:  # made without hooks
            loosely_named = loosely_named + self._tunings.get(
                (request.kind, request.name, tuning.signature), []
            )
        found = self._tunings.get((name.kernel, name.key), [])
        found = found + [entry for entry in loosely_named if not _is_namesake(entry, tuning)]
        gpu = request.gpu() if found else None

        def preference(entry: Entry) -> tuple[bool, bool, float, str]:
            is_for_here = bool(gpu and gpu.is_called(entry.gpu))
            return is_for_here, entry.fact("candidates") == name.candidates, last_seen(entry), entry.id

        return max(found, key=preference, default=None)


def _is_namesake(entry: Entry, tuning: Tuning) -> bool:
    """Whether the entry is known to belong to another kernel of the same name."""
    return bool(entry.source) and not entry.kernel.may_be(tuning.request.kernel)


def _is_current_op(path: str) -> bool:
    return os.path.basename(path) == f"{current_op() or 'default'}.json"


def _entries_in(state: str) -> list[Entry]:
    from cachectl.api import Store  # slow to import, and files of recorded configs do not need it

    return Store().ls(state=state)
