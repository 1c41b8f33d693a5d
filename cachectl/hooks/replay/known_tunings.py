"""Finding a running program's tuning among the entries of another state."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cachectl.formats import TIMING_KINDS, TUNING_KINDS
from cachectl.formats.recorded.format import REFERENCE, Recorded
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.replay.held import HeldChoice, choices_in
from cachectl.hooks.serve import hook_store
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.tuning import RecordName
from cachectl.hooks.session import session
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, measured
from cachectl.runs.logs import RUN_PREFIX, resolve_run
from cachectl.runs.settings import current_op
from cachectl.store.locations import Locations
from cachectl.store.versions import last_seen


class Named(Protocol):
    """The part of a `Tuning` by which it is found."""

    request: Request
    name: RecordName
    signature: str | None


class Pin(NamedTuple):
    record: Any  # as a file of recorded configs holds it, which may be malformed
    entry: Entry

    @classmethod
    def of(cls, entry: Entry) -> Pin:
        return cls({"kwargs": entry.config}, entry)

    @property
    def reference_ms(self) -> float | None:
        return measured(self.record.get(REFERENCE, self.entry.fact(REFERENCE)))


class KnownTunings:
    def __init__(self) -> None:
        self.records: dict[tuple[str, ...], Pin] = {}
        self._tunings: dict[tuple[str | None, ...], list[Entry]] = {}
        self._by_id: dict[str, Entry] = {}
        self._held: dict[tuple[str, ...], Pin] = {}

    def add_entries(self, entries: Sequence[Entry]) -> None:
        for holder in sorted(filter(choices_in, entries), key=last_seen):
            for choice in choices_in(holder) or ():
                self._add_held(choice, holder)
        usable = [e for e in entries if e.kind in TUNING_KINDS - TIMING_KINDS and e.config is not None]
        for entry in sorted(usable, key=lambda each: is_current_op(each.key.partition("/")[0])):
            if entry.kind == Recorded.file_kind:
                kernel, _, key = entry.key.partition("/")[2].partition("/[")
                self.records[kernel, f"[{key}"] = Pin.of(entry)
            else:
                name = entry.fact("replay") or (entry.kind, entry.name, entry.signature)
                self._tunings.setdefault(tuple(name), []).append(entry)
                self._by_id[entry.id] = entry

    def _add_held(self, choice: HeldChoice, holder: Entry) -> None:
        for kernel in (choice.name.kernel, choice.name.with_candidates):
            self._held[kernel, choice.key] = Pin({"kwargs": choice.config}, holder)

    def held(self, name: RecordName) -> Pin | None:
        """A choice that is built into another entry. The one that was used last counts."""
        return self._held.get((name.with_candidates, name.key)) or self._held.get((name.kernel, name.key))

    def with_id(self, entry_id: str | None) -> Entry | None:
        return self._by_id.get(entry_id or "")

    def digest(self, prefix: str) -> str:
        """Of all winners whose kernel, or else whose kind, starts with this. Empty if there are none."""
        pinned = [(name, pin.record) for name, pin in (*self.records.items(), *self._held.items())]
        winners = [*pinned, *((name, entry.config) for name, own in self._tunings.items() for entry in own)]
        texts = sorted({repr(each) for each in winners if str(each[0][0]).startswith(prefix)})
        return short_hash(texts) if texts else ""

    def recorded(self, tuning: Named) -> Pin | None:
        names = (tuning.name, *tuning.name.earlier)
        for name, kernel in ((n, each) for n in names for each in (n.with_candidates, n.kernel, n.short)):
            if pin := self.records.get((kernel, name.key)):
                entry = pin.entry
                if not entry.facts and entry.path.endswith(Recorded.suffix):
                    entry = hook_store.with_facts(
                        Cache("recorded", os.path.dirname(entry.path), "replay"), entry
                    )
                if kernel.startswith(name.kernel) or not _is_namesake(entry, tuning):
                    return pin._replace(entry=entry)
        return None

    def stored(self, tuning: Named) -> list[Entry]:
        """Best match first. A state may hold the tuning for several GPUs, compilers and versions of the source."""
        request, name = tuning.request, tuning.name
        names = (name, *name.earlier)
        loosely_named = [entry for each in names for entry in self._tunings.get((each.short, each.key), [])]
        if tuning.signature is not None:  # made without hooks
            loosely_named = loosely_named + self._tunings.get(
                (request.kind, request.name, tuning.signature), []
            )
        found = [entry for each in names for entry in self._tunings.get((each.kernel, each.key), [])]
        found = found + [entry for entry in loosely_named if not _is_namesake(entry, tuning)]
        gpu = request.gpu() if found else None

        def preference(entry: Entry) -> tuple[bool, bool, float, str]:
            is_for_here = bool(gpu and gpu.is_called(entry.gpu))
            return is_for_here, entry.fact("candidates") == name.candidates, last_seen(entry), entry.id

        return sorted(found, key=preference, reverse=True)


def _is_namesake(entry: Entry, tuning: Named) -> bool:
    """Whether the entry is known to belong to another kernel of the same name."""
    return bool(entry.source) and not entry.kernel.may_be(tuning.request.kernel)


def is_current_op(path: str) -> bool:
    return os.path.basename(path) == f"{current_op() or 'default'}.json"


def before_this_run(state: str) -> str:
    """The state as it was named before this run began to log, and so became the last one itself."""
    if not state.startswith(RUN_PREFIX):
        return state
    return RUN_PREFIX + resolve_run(Locations.resolve().store, state, ignoring=session.run)
