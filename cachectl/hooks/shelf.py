"""The hooks' way into the store: locks, entries, facts and undoable changes, one key at a time."""

from __future__ import annotations

import atexit
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cachectl.entry import Entry, Files
from cachectl.errors import CachectlError, LockTimeout
from cachectl.formats import FORMATS
from cachectl.formats.base import Change, Workspace
from cachectl.hooks.session import session
from cachectl.hooks.work import Place, Work
from cachectl.locations import Cache, Locations
from cachectl.store import facts, journal, locks
from cachectl.store.live import Live
from cachectl.store.state import InMemory

if TYPE_CHECKING:
    from cachectl.store.history import Record

SET_ASIDE = "set aside"
_ANNOUNCE_SECONDS = 0.05
_ROWS_BEFORE_LISTING = 10

_row_lookups = itertools.count()
_unsaved: dict[Cache, list[tuple[Entry, dict[str, Any]]]] = {}
_known: dict[Cache, dict[tuple[str, str | None], list[Entry]]] = {}


@contextmanager
def waiting_for(directory: str, name: str, label: str) -> Iterator[bool]:
    """Hold a lock if it can be had in time, and yield whether it was. The work is done either way."""
    with ExitStack() as stack:
        started, held = time.monotonic(), False
        try:
            stack.enter_context(locks.hold(directory, name, timeout=session.settings.timeout))
            held = True
        except LockTimeout:
            holders = (
                " and ".join(map(locks.describe_holder, locks.holders(directory, name))) or "another process"
            )
            session.warn(
                "timeout",
                f"{holders} has kept {label} for over {session.settings.timeout:g} s "
                "(CACHECTL_LOCK_TIMEOUT); going on without it",
            )
        except locks.LocksUnavailable as error:
            session.warn("write", f"{error}; the job goes on, but processes may repeat each other's work")
        if (waited := time.monotonic() - started) > _ANNOUNCE_SECONDS:
            session.log("waited", name=label, seconds=round(waited, 3))
        yield held


def key_lock(work: Work) -> AbstractContextManager[object]:
    if not (work.id and session.settings.wait):
        return nullcontext()
    return waiting_for(work.places[0].cache.shared(), f"{work.kind} {work.id[:16]}", work.label)


def _locations(cache: Cache) -> Locations:
    return Locations((cache,), Locations.resolve().store)


@lru_cache(maxsize=32)
def _as_first_seen(cache: Cache) -> Live:
    """Reads the cache's facts once. Its entries are still found afresh."""
    return Live(_locations(cache))


def find(place: Place, fresh_facts: bool = False) -> Entry | None:
    live = Live(_locations(place.cache)) if fresh_facts else _as_first_seen(place.cache)
    return None if place.cache.unreachable else live.find(place.cache.family, place.key)


def glance(place: Place) -> Entry | None:
    """Like `find`, for noting a use. Finding a row copies its database, so after a few all are listed once."""
    if place.cache.family == "flaggems" and next(_row_lookups) >= _ROWS_BEFORE_LISTING:
        return _rows(place.cache).get(place.key) or find(place)
    return find(place)


@lru_cache(maxsize=4)
def _rows(cache: Cache) -> dict[str, Entry]:
    return {entry.key: entry for entry in Live(_locations(cache)).scan(cache).entries}


def contents(place: Place) -> Files:
    entry = find(place)
    for _, files in _as_first_seen(place.cache).read([entry] if entry else []):
        return files
    raise LookupError(f"{place.key} is not in {place.cache.path}")


def _checked(place: Place, fresh_facts: bool = False) -> Entry | None:
    """With its contents checked: a framework hands a cut binary to the loader, which can kill the process."""
    entry = find(place, fresh_facts) if fresh_facts else glance(place)
    if entry and entry.files:
        read = next(_as_first_seen(place.cache).read([entry]), None)
        return read and entry._replace(state=read[0].state, problem=read[0].problem, digest=read[0].digest)
    if entry is None and place.cache.family == "tilelang":
        with suppress(OSError):  # tilelang publishes by rename, and from 0.1.16 an empty one fails for good
            os.rmdir(os.path.join(place.cache.path, place.key))
    return entry


def inspect(work: Work) -> tuple[Place, Entry | None]:
    """The entry that the framework would load. Sets `work.damage`."""
    work.damage = None
    with session.bookkeeping():
        for place in work.places:
            if entry := _checked(place, fresh_facts="validate" in session.settings.modes):
                work.damage = entry.problem
                return place, entry
    return work.places[0], None


def note(cache: Cache, entry: Entry, seen: dict[str, Any]) -> None:
    if cache in _known and "producer" in seen:  # just made, so the next miss is compared with it too
        rest = {
            name: value for name, value in seen.items() if name not in entry._fields or name == "producer"
        }
        _remember(
            cache, entry._replace(function=seen.get("function"), arguments=seen.get("arguments"), facts=rest)
        )
    if cache.writable:
        facts.record(cache, [(entry, seen)])


def note_use(cache: Cache, entry: Entry, seen: dict[str, Any]) -> None:
    """Ranks that start together must not queue for this: if the file is busy, it goes in with the next."""
    if cache.writable:
        _unsaved.setdefault(cache, []).append((entry, seen))
        with ExitStack() as stack, suppress(LockTimeout):
            with suppress(locks.LocksUnavailable):
                stack.enter_context(locks.hold(cache.shared(), journal.LOCK, timeout=0))
            facts.record(cache, _unsaved.pop(cache, []))


@atexit.register
def _save_uses() -> None:
    for cache in list(_unsaved):
        with session.bookkeeping():
            facts.record(cache, _unsaved.pop(cache, []))


def note_checksums(place: Place, entry: Entry) -> None:
    """Triton keeps none, nor does tilelang for a tuning. With them, a swapped file shows as damage."""
    for read, files in _as_first_seen(place.cache).read([entry] if entry.files else []):
        if read.state == "ok" and (checksums := facts.checksums_of(read, files, read.path)):
            facts.record_checksums(place.cache, [checksums])


def known(work: Work) -> list[Entry]:
    """Entries of the same kind and name. A cache is listed at its first miss, and never in a warm process."""
    found: list[Entry] = []
    for cache, _ in work.places:
        if cache not in _known:
            entries = Live(_locations(cache)).scan(cache).entries
            _known[cache] = {}
            for entry in entries:
                _remember(cache, entry)
        for name in {work.function, work.name}:
            found += _known[cache].get((work.kind, name), [])
    return found


def _remember(cache: Cache, entry: Entry) -> None:
    _known[cache].setdefault((entry.kind, entry.function or entry.name), []).append(entry)


def removed_by(place: Place, entry_id: str) -> Record | None:
    """The operation that last took this entry out of the cache."""
    locations = _locations(place.cache)
    try:
        changed = os.stat(os.path.join(locations.store, "log")).st_mtime_ns
    except OSError:
        return None
    return _removals(locations, changed).get(entry_id)


@lru_cache(maxsize=8)
def _removals(locations: Locations, changed: int) -> dict[str, Record | None]:
    from cachectl.store.history import History

    history = History(locations)
    here = history.places().items()
    records = [record for record in history.records() if record.undoable and here <= record.caches.items()]
    return {
        step.id: None if step.after else record
        for record in reversed(records)
        if record.removed
        for step in history.steps(record)
    }


def set_aside_damaged(work: Work) -> None:
    """Under the key's lock. tilelang never overwrites an entry, so a damaged one has to go first."""
    if not work.damage:
        return
    with session.bookkeeping():
        place = work.places[0]
        entry = _checked(place) or _unreadable_file(place)
        if entry and entry.state != "ok":
            _apply(place.cache, SET_ASIDE, work, remove=[entry])
            session.say(f"set the damaged {work.label} aside ({entry.problem}), and will build it again")


def _unreadable_file(place: Place) -> Entry | None:
    if place.cache.family != "flaggems":
        return None
    entries = Live(_locations(place.cache)).scan(place.cache).entries
    return next((entry for entry in entries if entry.key == place.key.partition("/")[0]), None)


def replace(operation: str, work: Work, contents: Sequence[tuple[Place, Files]]) -> None:
    """Give entries of one cache new contents, so that one `undo` takes back all that this run changed."""
    pairs, new_contents = [], []
    for place, files in contents:
        old = find(place, fresh_facts=True)
        if old is None:
            raise CachectlError(f"the stored {work.label} is out of reach, so it stays as it is")
        new_contents.append((Entry(old.id, old.kind, old.key, old.path, old.name, links=old.links), files))
        pairs.append(old)
    source = InMemory(new_contents)
    _apply(
        contents[0][0].cache,
        operation,
        work,
        source=source,
        replace=list(zip(pairs, source.entries(), strict=True)),
    )


def _apply(cache: Cache, operation: str, work: Work, **changes: Any) -> None:
    from cachectl.store.executor import Executor
    from cachectl.store.plan import Plan

    executor = Executor(_locations(cache), timeout=session.settings.timeout, wait_for_user=False)
    done = executor.apply(Plan(operation, work.label, group=f"run {session.run}", **changes))
    if causes := [cause for _, cause in (*done.failed, *done.skipped)]:
        raise CachectlError(f"could not change the stored {work.label}: {causes[0]}")


def add(cache: Cache, entry: Entry, files: Files) -> None:
    """A new record destroys nothing, so like a framework's own writes it stays out of the history."""
    workspace = Workspace(None, 0, session.settings.timeout)
    changes, adapter = [Change(None, entry, files)], FORMATS[cache.family]
    with waiting_for(cache.shared(), "write", entry.path):
        adapter.prepare(cache, changes, workspace)
        for result in adapter.commit(cache, changes, workspace):
            if result.error:
                raise result.error


def entries_in(state: str) -> list[Entry]:
    from cachectl.api import Store

    return Store().ls(state=state)
