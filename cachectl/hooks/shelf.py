"""The hooks' way into the store: locks, entries, facts and undoable changes, one key at a time."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from cachectl.cache import Cache
from cachectl.entry import Entry, Files
from cachectl.errors import CachectlError, LockTimeout
from cachectl.formats import FORMATS, TUNING_KINDS
from cachectl.grouping import grouped
from cachectl.hooks.session import session
from cachectl.hooks.work import Place, Work
from cachectl.locations import Locations
from cachectl.runs.ids import group_of
from cachectl.state import InMemory
from cachectl.store import facts, locks, upkeep
from cachectl.store.live import Live

if TYPE_CHECKING:
    from cachectl.store.history import Record

SET_ASIDE, REBUILD = "set aside", "rebuild"
_LOGGED_WAIT_SECONDS = 0.05
SILENT_WAIT_SECONDS = 5

_noted: set[Cache] = set()
_changed: set[tuple[Locations, str]] = set()  # with the group of operations


@contextmanager
def waiting_for(
    directory: str, name: str, label: str, on_long_wait: Callable[[str], None] | None = None
) -> Iterator[bool]:
    """Hold a lock if it can be had in time, and yield whether it was. The work is done either way.

    `on_long_wait` is told who holds it.
    """
    timeout = session.settings.timeout

    def holders() -> str:
        return " and ".join(map(locks.describe_holder, locks.holders(directory, name))) or "another process"

    def announce(_: str) -> None:
        if on_long_wait:
            on_long_wait(holders())
        else:
            limit = f"for at most {timeout:g} s (CACHECTL_LOCK_TIMEOUT)"
            session.say_once(name, f"waiting {limit} for {holders()}, which is using {label}")

    with ExitStack() as stack:
        started, held = time.monotonic(), False
        try:
            stack.enter_context(
                locks.hold(
                    directory, name, timeout=timeout, on_wait=announce, silent_seconds=SILENT_WAIT_SECONDS
                )
            )
            held = True
        except LockTimeout:
            session.warn(
                "timeout",
                f"{holders()} has kept {label} for over {timeout:g} s (CACHECTL_LOCK_TIMEOUT); going on without it",
            )
        except locks.LocksUnavailable as error:
            session.warn("write", f"{error}; the job goes on, but processes may repeat each other's work")
        if (waited := time.monotonic() - started) > _LOGGED_WAIT_SECONDS:
            session.log("waited", name=label, seconds=round(waited, 3))
        yield held


def key_lock(work: Work) -> AbstractContextManager[object]:
    if not (work.id and session.settings.wait):
        return nullcontext()
    is_tuning = work.kind in TUNING_KINDS

    def announce(holder: str) -> None:
        # Any tuning may be the one that hangs. Compiles never need a second process, and there are many.
        session.say_once(
            work.label if is_tuning else "compile",
            f"waiting for {holder}, which is {'tuning' if is_tuning else 'compiling'} {work.label}; "
            "CACHECTL_WAIT=0 turns waiting off, as a tuning that needs several ranks requires",
        )

    return waiting_for(work.places[0].cache.shared(), f"{work.kind} {work.id[:16]}", work.label, announce)


def _locations(cache: Cache) -> Locations:
    return Locations((cache,), Locations.resolve().store)


def _live(cache: Cache) -> Live:
    return Live(Locations((cache,), store=""))  # finding an entry needs no history


def find(place: Place) -> Entry | None:
    return None if place.cache.unreachable else _live(place.cache).find(place.cache.family, place.key)


def with_facts(cache: Cache, entry: Entry) -> Entry:
    return _live(cache).with_facts(cache, entry)


def contents(place: Place) -> Files:
    entry = find(place)
    for _, files in _live(place.cache).read([entry] if entry else []):
        return files
    raise LookupError(f"{place.key} is not in {place.cache.path}")


def _checked(place: Place) -> Entry | None:
    """With its contents checked: a framework hands a cut binary to the loader, which can kill the process."""
    entry = find(place)
    if entry and entry.files:
        read = next(_live(place.cache).read([entry]), None)
        return read and entry._replace(state=read[0].state, problem=read[0].problem, digest=read[0].digest)
    if entry is None and place.cache.family == "tilelang":
        with suppress(OSError):  # tilelang publishes by rename, and from 0.1.16 an empty one fails for good
            os.rmdir(os.path.join(place.cache.path, place.key))
    return entry


def inspect(work: Work) -> tuple[Place, Entry | None]:
    """The entry that the framework would load. Sets `work.damage` and `work.outdated`."""
    place, entry = work.places[0], None
    with session.bookkeeping():
        found = ((each, checked) for each in work.places if (checked := _checked(each)))
        place, entry = next(found, (place, None))
    work.damage = entry.problem if entry else None
    work.outdated = None if work.damage else work.find_outdated(entry)
    return place, entry


def note(cache: Cache, entry: Entry, seen: dict[str, Any]) -> None:
    if cache.writable:
        facts.record(cache, [(entry, seen)])
        _noted.add(cache)


@atexit.register
def _tidy_up() -> None:
    """What takes longer in a larger cache waits until the program has done its work."""
    with session.bookkeeping():
        while _changed:
            from cachectl.store.history.folding import fold

            fold(*_changed.pop())
        while _noted:
            upkeep.tidy(_noted.pop())


def note_checksums(place: Place, entry: Entry) -> None:
    """Triton keeps none, nor does tilelang for a tuning. With them, a swapped file shows as damage."""
    for read, files in _live(place.cache).read([entry] if entry.files else []):
        if read.state == "ok" and (checksums := facts.checksums_of(read, files, read.path)):
            facts.record_checksums(place.cache, [checksums])


def sharing(work: Work, fact: str) -> Iterator[Entry]:
    """Other entries with this work's `call` or `series`."""
    if value := work.name_facts(work.kind).get(fact):
        for cache, _ in work.places:
            found = () if cache.unreachable else _live(cache).find_by_fact(cache, fact, value)
            yield from (entry for entry in found if entry.id != work.id)


def scan_for_namesakes(work: Work) -> list[Entry] | None:
    """Other entries of this kind and name that `sharing` cannot find. None if the cache is too large to scan."""
    scans = [_unindexed(cache) for cache, _ in work.places]
    if None in scans:
        return None
    names = {work.function, work.name}
    found = (
        entry for scan in filter(None, scans) for name in names for entry in scan.get((work.kind, name), ())
    )
    return [entry for entry in found if entry.id != work.id]


@lru_cache(maxsize=32)
def _unindexed(cache: Cache) -> dict[tuple[str, str | None], list[Entry]] | None:
    if not FORMATS[cache.family].is_quick_to_scan(cache):
        return None
    entries = (entry for entry in Live(_locations(cache)).scan(cache).entries if not entry.fact("series"))
    return grouped(entries, lambda entry: (entry.kind, entry.function or entry.name))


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
    identity, family = history.identity(), locations.caches[0].family
    records = [record for record in history.records() if record.undoable and identity.covers(record, family)]
    return {
        step.id: None if step.after else record
        for record in reversed(records)
        if record.removed
        for step in history.steps(record)
    }


def set_aside_unusable(work: Work) -> None:
    """Under the key's lock. tilelang never overwrites an entry, so one that is of no use has to go first."""
    if not (work.damage or work.outdated):
        return
    with session.bookkeeping():
        place = work.places[0]
        entry = _checked(place) or _unreadable_file(place)
        if entry and entry.state != "ok":
            _apply(place.cache, SET_ASIDE, work, remove=[entry])
            session.say(f"set the damaged {work.label} aside ({entry.problem}), and will build it again")
        elif entry and work.outdated:
            _apply(place.cache, REBUILD, work, remove=[entry])


def _unreadable_file(place: Place) -> Entry | None:
    if place.cache.family != "flaggems":
        return None
    entries = Live(_locations(place.cache)).scan(place.cache).entries
    return next((entry for entry in entries if entry.key == place.key.partition("/")[0]), None)


def replace(operation: str, work: Work, contents: Sequence[tuple[Place, Files]]) -> None:
    """Give entries of one cache new contents, so that one `undo` takes back all that this run changed."""
    pairs, new_contents = [], []
    for place, files in contents:
        old = find(place)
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
    group = group_of(session.run)
    _changed.add((_locations(cache), group))
    done = executor.apply(Plan(operation, work.label, group=group, **changes))
    if causes := [cause for _, cause in (*done.failed, *done.skipped)]:
        raise CachectlError(f"could not change the stored {work.label}: {causes[0]}")


def entries_in(state: str) -> list[Entry]:
    from cachectl.api import Store

    return Store().ls(state=state)
