"""Folding the many small operations of a hooked run into one, so that its history is a few files.

Hooks log each replacement before they make it, which takes three files. One `undo` takes back a whole
group either way. A kill at any step leaves both forms, and `undo` reads those as it would one.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import groupby

from cachectl.errors import CachectlError
from cachectl.filesystem import delete
from cachectl.locations import Locations
from cachectl.store import locks
from cachectl.store.bundle import Bundle
from cachectl.store.history import History, Record, Step
from cachectl.units import count

_FEW = 4  # so many operations are more telling in the log as they are


def fold(locations: Locations, group: str) -> None:
    """Does nothing while another process is using the history, or if a file cannot be read."""
    history = History(locations)
    with suppress(OSError, CachectlError):
        if len(history.files("log")) > _FEW and _stretches(history, group):
            with locks.hold(history.directory, History.LOCK, timeout=0):
                for records in _stretches(history, group):
                    _fold(history, records)


def _stretches(history: History, group: str) -> list[list[Record]]:
    """Replacements that no other operation came between, oldest first."""
    unreadable: list[str] = []
    records = history.records(unreadable)
    undone = {id for record in records for id in record.undoes}

    def host_if_foldable(record: Record) -> object:
        only_replaces = record.undoable and record.manifest and not (record.added or record.removed)
        return only_replaces and record.group == group and record.id not in undone and record.host

    stretches = [list(own) for host, own in groupby(reversed(records), host_if_foldable) if host]
    return [own for own in stretches if len(own) > _FEW and _share_places(own) and not unreadable]


def _share_places(records: list[Record]) -> bool:
    places = {place for record in records for place in record.caches.items()}
    return len(places) == len(dict(places))


def _fold(history: History, records: list[Record]) -> None:
    steps: dict[str, Step] = {}
    for step in (step for record in records for step in history.steps(record)):
        steps[step.id] = steps.get(step.id, step)._replace(after=step.after)
    saved = history.state(*records)
    entries = saved.entries()
    digests = {entry.digest for entry in entries}
    packs = history.packs()
    small_packs = [pack.path for pack in packs if digests.issuperset(pack.digests())]
    history.keep(saved, entries, set())
    (new_pack,) = set(history.files("packs")) - {pack.path for pack in packs}
    copy = Bundle(new_pack, local=True)
    if {entry.digest for entry, _ in copy.read(copy.entries())} != digests:
        return
    oldest = {entry.id: entry for entry in reversed(entries) if entry.digest == steps[entry.id].before}
    merged = records[-1]._replace(
        operation=", ".join(sorted({record.operation for record in records})),
        detail=f"{count(len(steps), 'entry')} in {records[-1].group}",
        caches={family: path for record in records for family, path in record.caches.items()},
        manifest=history.write_manifest(list(oldest.values())),
        replaced=len(steps),
    )
    history.write(merged, steps.values())
    for record in reversed(records[:-1]):  # newest first: `undo` goes back to what the oldest says
        delete(history.record_path(record))
    needed = {record.manifest for record in history.records()}
    manifests = {record.manifest for record in records} - needed
    for path in [*(history.path("manifests", name) for name in manifests if name), *small_packs]:
        delete(path)
