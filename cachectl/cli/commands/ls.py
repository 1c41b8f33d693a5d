"""`cachectl ls`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any

import typer

from cachectl.api import Store
from cachectl.cli.options import InState, Json, Names
from cachectl.entry import Entry
from cachectl.errors import UsageError
from cachectl.grouping import grouped
from cachectl.operations.status import totals_of
from cachectl.reports import terminal
from cachectl.reports.entries import by_name, names_of, print_entries, total
from cachectl.reports.entry_json import entry_json
from cachectl.select import Selector
from cachectl.units import format_size

# Sizes and times sort largest and newest first, with unknown values last.
_ORDERS: dict[str, Callable[[Entry], Any]] = {
    "name": by_name,
    "kind": lambda entry: (entry.kind, *by_name(entry)),
    "id": lambda entry: entry.id,
    "size": lambda entry: (-entry.size, entry.id),
    "files": lambda entry: (-entry.files, entry.id),
    "created": lambda entry: (-(entry.created or 0), entry.id),
    "last_used": lambda entry: (-(entry.last_used or 0), entry.id),
    "latency": lambda entry: (-(entry.latency_ms or 0), entry.id),
}
_GROUPS = (
    "name",
    "function",
    "kernel",
    "module",
    "kind",
    "family",
    "signature",
    "producer",
    "arch",
    "gpu",
    "state",
)


def ls(
    store: Store,
    selector: Selector,
    names: Names = None,
    state: InState = "live",
    sort: Annotated[str, typer.Option(metavar="FIELD", help=f"One of {', '.join(_ORDERS)}.")] = "name",
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help=f"Totals by {', '.join(_GROUPS)}.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only the first N.")] = None,
    as_json: Json = False,
) -> None:
    """List kernels, tunings and their winners.

    \b
    Examples:
      cachectl ls
      cachectl ls 'mm_*' --kind triton --sort size --limit 10
      cachectl ls --in kernel-cache.parquet --group-by name
    """
    order = _ORDERS.get({"age": "created", "latency_ms": "latency"}.get(sort, sort.replace("-", "_")))
    if order is None:
        raise UsageError(f"--sort takes {', '.join(_ORDERS)}, not {sort!r}")
    if group_by not in (None, *_GROUPS):
        raise UsageError(f"--group-by takes {', '.join(_GROUPS)}, not {group_by!r}")
    entries = sorted(store.ls(selector, state=state), key=order)
    _leave_to_the_collector(entries)
    if group_by:
        _print_groups(entries, group_by, limit, as_json)
    elif as_json:
        terminal.print_json_array(map(entry_json, entries[:limit]))
    elif entries:
        print_entries(entries[:limit])
        shown = f"the first {limit} of " if limit is not None and limit < len(entries) else ""
        terminal.say(shown + total(entries), "dim")
    else:
        terminal.say(
            "No entries." if selector else "No entries; `cachectl status` shows where cachectl looks."
        )


def _leave_to_the_collector(entries: list[Entry]) -> None:
    """Freeing 100,000 entries takes a tenth of `ls`. A cycle keeps them, and `main` collects none at exit."""
    cycle: list[object] = [entries]
    cycle.append(cycle)


def _print_groups(entries: list[Entry], field: str, limit: int | None, as_json: bool) -> None:
    names = names_of(entries) if field == "kernel" else {}
    members = grouped(entries, (lambda entry: names[entry.kernel]) if names else attrgetter(field))
    groups: list[dict[str, Any]] = sorted(
        ({field: value, **totals_of(own)} for value, own in members.items()), key=lambda g: -g["size"]
    )
    if as_json:
        terminal.print_json(groups[:limit])
        return
    rows = [
        (g[field] or "unknown", f"{g['entries']:,}", format_size(g["size"]), f"{g['files']:,}")
        for g in groups
    ]
    terminal.table([(field.upper(), "ENTRIES", "SIZE", "FILES"), *rows[:limit]], right=[1, 2, 3], header=True)
