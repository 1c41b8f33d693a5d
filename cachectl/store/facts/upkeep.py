"""Keeping a cache's journals short, by dropping the lines about entries deleted without cachectl."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

from cachectl.errors import LockTimeout
from cachectl.formats import FORMATS, KINDS, frameworks
from cachectl.formats.base.format import Unreadable
from cachectl.machine.mounts import why_locks_are_local
from cachectl.model.cache import Cache
from cachectl.store import facts, locks
from cachectl.store.facts import journal, proofs
from cachectl.store.facts.journal_lookup import Lookup
from cachectl.util.filesystem import list_directory

WRITE_LOCK = "write"  # held by whoever adds or removes entries
_SAMPLE_SIZE = 6


def tidy(cache: Cache, force: bool = False) -> None:
    """Compact the cache's journals if that is due.

    Does nothing if the cache is busy, may be busy on another host, or cannot be fully listed.
    """
    paths = list(filter(os.path.exists, map(cache.shared, (facts.FACTS, facts.CHECKSUMS, proofs.PROOFS))))
    with suppress(OSError, LockTimeout, locks.LocksUnavailable, Unreadable):
        if not (
            paths and (force or any(map(journal.has_outgrown_its_sweep, paths)) or _seems_emptied(cache))
        ):
            return
        if why_locks_are_local(cache.shared()):
            return
        # An import records facts before it publishes their entries, so take the write lock to exclude
        # imports.
        with (
            locks.hold(cache.shared(), WRITE_LOCK, timeout=0),
            locks.hold(cache.shared(), journal.LOCK, timeout=0),
        ):
            _sweep(cache, paths)


def _sweep(cache: Cache, paths: list[str]) -> None:
    """One listing serves all the journals, except one that a job has added to since: it may name a new entry."""
    sizes = {path: os.path.getsize(path) for path in paths}
    listed = _subjects(cache)

    def survivors(path: str) -> set[bytes]:
        return listed if os.path.getsize(path) == sizes[path] else _subjects(cache)

    for path in paths:
        journal.compact(path, partial(survivors, path))


def _seems_emptied(cache: Cache) -> bool:
    places = list(filter(None, map(facts.place_in, Lookup(cache.shared(facts.FACTS)).sample(_SAMPLE_SIZE))))
    keys = [key for kind, key in places if kind in KINDS and kind.partition("-")[0] == cache.family]
    return 2 * sum(FORMATS[cache.family].find(cache, key) is None for key in keys) > len(keys)


def _subjects(cache: Cache) -> set[bytes]:
    """The journal subjects to keep.

    Frameworks that use the same directory share its journals, and so do databases in one directory, so all
    their entries count.
    """
    sharers = [cache, *(cache._replace(family=family, file=None) for family in frameworks())]
    if cache.file:
        siblings = (child for child in list_directory(cache.path) if child.is_file())
        suffix = os.path.splitext(cache.file)[1]
        sharers += [cache._replace(file=child.name) for child in siblings if child.name.endswith(suffix)]
    return facts.subjects_of_unknown_kinds(cache) | {
        id[: journal.SUBJECT_LENGTH].encode()
        for each in set(sharers)
        for id in FORMATS[each.family].ids(each)
    }
