"""Planning what to delete for good: entries, leftovers and old history."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from cachectl.entry import Entry
from cachectl.errors import BadInput, NoMatch
from cachectl.filesystem import TEMPORARY_PREFIX, delete, list_directory, usage
from cachectl.installed import installed_versions, is_other_version
from cachectl.locations import Cache
from cachectl.select import Selector
from cachectl.store import locks, staging
from cachectl.store.bundle import Bundle
from cachectl.store.history import History, Record
from cachectl.store.live import Live
from cachectl.units import count, parse_age

# Anything younger may belong to a compile that is still running.
LEFTOVER_AGE = 3600


def stale(entries: Sequence[Entry]) -> list[Entry]:
    installed = installed_versions()
    if not installed:
        raise NoMatch(
            "--stale compares with the tilelang and Triton installed beside cachectl, and there is neither; "
            "name the old versions with --producer"
        )
    old = {p for p in {entry.producer for entry in entries} if is_other_version(p, installed)}
    return [entry for entry in entries if entry.producer in old]


def over_budget(entries: Sequence[Entry], max_size: int | None, max_files: int | None) -> list[Entry]:
    """The least recently used entries that must go for the rest to fit. Rows free no space, so they stay."""
    entries = [entry for entry in entries if entry.files]
    size, files = sum(entry.size for entry in entries), sum(entry.files for entry in entries)
    excess = []
    for entry in sorted(entries, key=lambda entry: (entry.last_used or entry.created or 0, entry.id)):
        if (max_size is None or size <= max_size) and (max_files is None or files <= max_files):
            break
        excess.append(entry)
        size, files = size - entry.size, files - entry.files
    return excess


def age_notes(entries: Sequence[Entry], selector: Selector, has_budget: bool) -> list[str]:
    if selector.older_than is not None and entries:
        return [
            "--older-than goes by creation, not by last use; --unused-for goes by what hooked runs recorded"
        ]
    if has_budget and (unseen := sum(entry.last_used is None for entry in entries)):
        return [f"no use is recorded for {count(unseen, 'entry')}, so they were ordered by creation"]
    return []


def old_leftovers(live: Live, cache: Cache) -> dict[str, int]:
    """Paths that are safe to delete now, with their sizes."""
    scan, cutoff = live.scan(cache), time.time() - LEFTOVER_AGE
    sizes = {path: usage(path).size for path in scan.trash}
    for path in scan.leftovers + _temporary_files(cache.shared()) + staging.contents(cache):
        if (used := usage(path)).modified < cutoff:
            sizes[path] = used.size
    return sizes


def leftovers(live: Live) -> dict[str, int]:
    found = {
        p: size for c in live.locations.caches if c.writable for p, size in old_leftovers(live, c).items()
    }
    return {path: size for path, size in found.items() if not staging.in_use(path)}


def _temporary_files(directory: str) -> list[str]:
    with suppress(OSError):
        return [child.path for child in list_directory(directory) if child.name.startswith(TEMPORARY_PREFIX)]
    return []


class HistoryPruner:
    """Drops records, then the manifests and contents that no remaining record needs."""

    def __init__(self, history: History, dropped: Sequence[Record], run_logs: Sequence[str] = ()) -> None:
        self._history, self._run_logs = history, run_logs
        self._dropped = {record.id for record in dropped}

    @classmethod
    def of_older(cls, history: History, age: str | float) -> HistoryPruner:
        """For operations, unnamed snapshots and run logs past an age."""
        from cachectl.store.runs import older_than

        cutoff = time.time() - parse_age(age)
        dropped = [
            record for record in history.records() if record.time_ns < cutoff * 1e9 and not record.named
        ]
        return cls(history, dropped, older_than(history.directory, cutoff))

    def _survey(self) -> tuple[list[str], list[Bundle], set[str]]:
        """Files that can go, in a safe order; packs that are needed in part; the digests still needed."""
        history, unreadable = self._history, list[str]()
        records = history.records(unreadable)
        if unreadable:
            raise BadInput(f"{unreadable[0]} cannot be read, and may need any pack; mend it or move it away")
        kept = [record for record in records if record.id not in self._dropped]
        manifests = {history.path("manifests", record.manifest) for record in kept if record.manifest}
        needed = {digest for path in manifests for digest in Bundle(path, local=True).digests()}
        # Oldest first, so that an operation never outlives the record of its undo.
        unneeded = [history.record_path(record) for record in reversed(records) if record.id in self._dropped]
        unneeded += [path for path in history.files("manifests") if path not in manifests]
        mixed = []
        for pack in history.packs():
            with suppress(BadInput):  # a damaged pack may still be of use to somebody
                digests = set(pack.digests())
                if digests.isdisjoint(needed):
                    unneeded.append(pack.path)
                elif not digests <= needed:
                    mixed.append(pack)
        for folder in ("", "log", "manifests", "packs"):
            unneeded += _temporary_files(history.path(folder))
        return [*unneeded, *self._run_logs], mixed, needed

    def plan(self, timeout: float | None) -> dict[str, int]:
        """The bytes that `apply` would free, by path."""
        with ExitStack() as stack:
            if os.path.exists(
                self._history.path(locks.FILE_NAME)
            ):  # keeps another pruner from deleting meanwhile
                with suppress(locks.LocksUnavailable):
                    stack.enter_context(
                        locks.hold(self._history.directory, History.LOCK, shared=True, timeout=timeout)
                    )
            unneeded, mixed, needed = self._survey()
            sizes = {path: usage(path).size for path in unneeded}
            for pack in mixed:
                digests = pack.digests()
                sizes[pack.path] = (
                    usage(pack.path).size * sum(d not in needed for d in digests) // len(digests)
                )
            return sizes

    def apply(self, timeout: float | None, failed: list[tuple[str, str]]) -> dict[str, int]:
        """Returns the bytes freed, by path."""
        freed: dict[str, int] = {}
        if not os.path.isdir(self._history.directory):
            return freed
        with locks.hold(self._history.directory, History.LOCK, timeout=timeout):
            unneeded, mixed, needed = self._survey()
            path = self._history.directory
            try:
                for path in unneeded:
                    size = usage(path).size
                    delete(path)
                    freed[path] = size
                for pack in mixed:  # last, because this alone needs free space
                    path, before = pack.path, usage(self._history.path("packs")).size
                    self._history.keep(pack, [e for e in pack.entries() if e.digest in needed], set())
                    delete(path)
                    freed[path] = before - usage(self._history.path("packs")).size
            except OSError as error:  # stop here: a record that stays needs its contents
                failed.append((path, error.strerror or str(error)))
        return freed
