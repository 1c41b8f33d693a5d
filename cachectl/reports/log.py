"""The history as a table."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence

from cachectl.reports import terminal
from cachectl.store.history.records import SNAPSHOT, Record


def print_log(records: Sequence[Record], undone: Collection[str]) -> None:
    rows = [_row(record, record.id in undone) for record in records]
    terminal.table([("ID", "WHEN", "WHO", "WHAT", "ENTRIES"), *rows], header=True)


def _row(record: Record, undone: bool) -> tuple[str, ...]:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.time_ns / 1e9))
    words = (record.operation, record.name, record.detail[:200], "(undone)" if undone else None)
    numbers = (("+", record.added), ("~", record.replaced), ("-", record.removed))
    changes = " ".join(f"{sign}{number:,}" for sign, number in numbers if number)
    entries = f"{record.entries:,}" if record.operation == SNAPSHOT else changes
    return (
        record.short_id,
        when,
        f"{record.user}@{record.host.partition('.')[0]}",
        " ".join(filter(None, words)),
        entries,
    )
