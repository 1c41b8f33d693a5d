"""Taking, finding and restoring snapshots, and taking operations back."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile

from cachectl import parallel
from cachectl.entry import Entry
from cachectl.errors import BadInput, CachectlError, NoMatch, UsageError
from cachectl.formats import FORMATS
from cachectl.formats.base import SETTLE_NS
from cachectl.store import locks
from cachectl.store.history import SNAPSHOT, History, Record
from cachectl.store.live import Live, changed_at
from cachectl.store.plan import Plan
from cachectl.store.state import Progress
from cachectl.units import count

CHANGED_SINCE = "changed since"
_NAME = re.compile(r"\w[\w.+@:-]{0,99}")


def all_snapshots(history: History) -> list[Record]:
    return [record for record in history.records() if record.operation == SNAPSHOT]


def find(history: History, name: str) -> Record:
    snapshots = all_snapshots(history)
    if found := next((record for record in snapshots if record.name == name), None):
        return found
    known = ", ".join(record.name or "" for record in snapshots[:5])
    advice = f"the latest are {known}" if known else "`cachectl snapshot NAME` takes one"
    raise NoMatch(f"there is no snapshot named {name!r}; {advice}")


def check_name(history: History, name: str) -> None:
    if name in ("list", "ls"):
        raise UsageError(f"that would take a snapshot named {name}; `cachectl log` lists the snapshots")
    if name == "live" or not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a snapshot; use letters, digits and . _ - + @ :, but not 'live'"
        )
    if any(record.name == name for record in all_snapshots(history)):
        raise CachectlError(f"a snapshot named {name} exists; choose another name, or drop it with --delete")


@contextmanager
def _locked(history: History, name: str, shared: bool, timeout: float | None, live: Live) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(
                locks.hold(history.directory, name, shared=shared, timeout=timeout, on_wait=live.notify)
            )
        except locks.LocksUnavailable as error:
            live.notify(f"{error}; going on without")
        yield


def take(
    live: Live, history: History, name: str | None, message: str, timeout: float | None, progress: Progress
) -> Record:
    if name is not None:
        check_name(history, name)
    history.require_known_version()
    with _locked(history, History.LOCK, True, timeout, live):
        record = history.new_record(SNAPSHOT, history.places(), detail=message, named=name is not None)
        stored = history.stored_digests()
        unchanged, unread = _split_by_stamp(live.own_entries(), history, stored)
        entries = unchanged + history.keep(live, unread, stored, progress)
        manifest = history.write_manifest(entries)
        record = record._replace(manifest=manifest, entries=len(entries), size=sum(e.size for e in entries))
        with _locked(history, "snapshot names", False, timeout, live):
            name = _dated_name(history) if name is None else name
            check_name(history, name)
            return history.write(record._replace(name=name))


def rehearse(live: Live, history: History, name: str | None) -> Record:
    entries, name = live.own_entries(), _dated_name(history) if name is None else name
    check_name(history, name)
    return history.new_record(
        SNAPSHOT, (), name=name, entries=len(entries), size=sum(e.size for e in entries)
    )


def _dated_name(history: History) -> str:
    taken = {record.name for record in all_snapshots(history)}
    date = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    return next(
        name for n in range(1, len(taken) + 2) if (name := date if n == 1 else f"{date}.{n}") not in taken
    )


def _split_by_stamp(
    entries: list[Entry], history: History, stored: set[str]
) -> tuple[list[Entry], list[Entry]]:
    """Entries whose every file has the size and times that the last snapshot saw, and the others."""
    places = history.places()
    last = next((record for record in all_snapshots(history) if record.caches == places), None)
    saved: dict[str, Entry] = {}
    if last:
        with suppress(BadInput, OSError):
            saved = {entry.id: entry for entry in history.state(last).entries()}
    unchanged, unread = [], []
    stamps = parallel.spread(lambda entry: FORMATS[entry.family].stamp(entry) if saved else None, entries)
    for entry, stamp in zip(entries, stamps, strict=True):
        old = saved.get(entry.id)
        if (
            last
            and old
            and old.stamp
            and old.digest in stored
            and old.mark == entry.mark
            and changed_at(old.stamp) < last.time_ns - SETTLE_NS
            and old.stamp == stamp
        ):
            read_then = ("digest", "stamp", "points_to", "state", "problem", "size")
            unchanged.append(entry._replace(**{field: getattr(old, field) for field in read_then}))
        else:
            unread.append(entry)
    return unchanged, unread


def plan_restore(
    live: Live, history: History, name: str, choose: Callable[[list[Entry]], list[Entry]]
) -> Plan:
    record = find(history, name)
    state = history.state(record)
    saved, present = state.entries(), live.own_entries()
    chosen = {entry.id for entry in choose(saved + present)}
    wanted = {entry.id: entry for entry in saved if entry.id in chosen}
    plan = Plan("restore", name, state, from_history=True)
    for entry in live.with_digests([entry for entry in present if entry.id in chosen]):
        target = wanted.pop(entry.id, None)
        if target is None:
            plan.remove.append(entry)
        elif target.digest != entry.digest:
            plan.replace.append((entry, target))
    plan.add = list(wanted.values())
    if record.caches != history.places():
        plan.notes.append(f"{name} was taken of caches in other places")
    return plan


def _last_operations(history: History) -> tuple[list[Record], list[str]]:
    """The latest operation that is ours to take back, with the rest of its group, and what came after it."""
    records, places, host = history.records(), history.places(), locks.whoami()["host"]
    undone = {id for record in records for id in record.undoes}
    ours = [
        r for r in records if r.host == host and r.caches.items() <= places.items() and r.id not in undone
    ]
    undoable = [record for record in ours if record.undoable]
    if not undoable:
        foreign = sum(record.undoable and record.id not in undone for record in records)
        why = (
            f": the log's {count(foreign, 'operation')} acted on another host or other caches"
            if foreign
            else ""
        )
        why = why or (": prune keeps no copy" if any(record.operation == "prune" for record in ours) else "")
        raise NoMatch(f"nothing to undo here{why}; `cachectl log` shows the history")
    last = undoable[0]
    group = list(takewhile(lambda record: record.group == last.group, undoable)) if last.group else [last]
    return group, [record.operation for record in ours if record.time_ns > last.time_ns]


def plan_undo(live: Live, history: History) -> Plan:
    records, later = _last_operations(history)
    state = history.state(*records)
    copies = {(entry.id, entry.digest): entry for entry in state.entries()}
    before: dict[str, str | None] = {}
    after: dict[str, str | None] = {}
    for record in records:
        for step in history.steps(record):
            before[step.id] = step.before
            after.setdefault(step.id, step.after)
    detail = f"{records[0].operation} {records[0].detail}".strip()
    plan = Plan("undo", detail, state, from_history=True, undoes=[record.id for record in records])
    if "prune" in later:
        plan.notes.append(
            f"a later prune kept no copy and stays; this takes back the {records[0].operation} before it"
        )
    present = {e.id: e for e in live.with_digests([e for e in live.own_entries() if e.id in before])}
    for id, digest in before.items():
        now, old = present.get(id), copies.get((id, digest))
        if now is None:
            plan.add += [old] if old else []
        elif now.digest == digest and not (old and digest == after[id] and old.points_to != now.points_to):
            continue
        elif now.digest != after[id]:
            plan.skipped.append((now, CHANGED_SINCE))
        elif old:
            plan.replace.append((now, old))
        else:
            plan.remove.append(now)
    return plan
