"""Finding snapshots in the log."""

from __future__ import annotations

from cachectl.errors import NoMatch
from cachectl.store.history.files import BadFile, History
from cachectl.store.history.records import SNAPSHOT, Record


def all_snapshots(history: History, bad: list[BadFile] | None = None) -> list[Record]:
    return [record for record in history.records(bad) if record.operation == SNAPSHOT]


def find(history: History, name: str) -> Record:
    """Find a snapshot by name.

    Projects that share a store can use the same name, so a snapshot of these caches is preferred to another
    project's.
    """
    bad: list[BadFile] = []
    snapshots = all_snapshots(history, bad)
    if found := [record for record in snapshots if record.name == name]:
        return next(filter(history.identity().is_ours, found), found[0])
    known = ", ".join(record.name or "" for record in snapshots[:5])
    advice = f"the latest are {known}" if known else "`cachectl snapshot NAME` takes one"
    if bad:
        raise NoMatch(
            f"no readable snapshot is named {name!r}, and {bad[0].path} {bad[0].problem}; {bad[0].advice}"
        )
    raise NoMatch(f"there is no snapshot named {name!r}; {advice}")


def find_copies(history: History, name: str) -> Record:
    """A snapshot by name, or else an operation by id, whose manifest lists what it removed or replaced."""
    try:
        return find(history, name)
    except NoMatch:
        for record in history.records():
            if record.manifest and name in (record.id, record.short_id):
                return record
        raise
