"""Commands that only look: status, ls, show, env."""

import shlex
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.entry_json import entry_json
from cachectl.cli.options import InState, Json, Names, kernel_names
from cachectl.entry import Entry, iso_time
from cachectl.errors import NoMatch, UsageError
from cachectl.grouping import grouped
from cachectl.select import Selector
from cachectl.store.details import Details
from cachectl.store.status import totals_of
from cachectl.units import count, format_config, format_latency, format_size, plain

# Sizes and times sort largest and newest first, and what is unknown last.
_ORDERS: dict[str, Callable[[Entry], Any]] = {
    "name": render.by_name,
    "kind": lambda entry: (entry.kind, *render.by_name(entry)),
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
_SHOWN_FACTS = ("contended", "validated", "sm_count", "build")
_BAR = 12


def status(
    store: Store,
    duplicates: Annotated[
        bool, typer.Option("--duplicates", help="Also read every kernel to count repeats.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show where each cache is and what it holds.

    \b
    Example:
      cachectl status
    """
    found = store.status(duplicates=duplicates)
    if as_json:
        output.print_json(found)
        return
    for cache in found["caches"]:
        _print_cache(cache)
    output.say(
        f"{count(found['entries'], 'entry')}, {format_size(found['size'])} in {count(found['files'], 'file')}",
        "bold",
    )
    history = found["store"]
    where = output.short_path(history["path"])
    output.say(
        f"History: {count(history['snapshots'], 'snapshot')}, {format_size(history['size'])} in {where}"
    )
    if repeated := found["duplicates"]:
        output.say(
            f"Duplicates: {count(repeated['entries'], 'kernel')} ({format_size(repeated['size'])}) "
            "with the same code as another key"
        )
    if found["damaged"]:
        output.say(
            f"Damaged: {count(found['damaged'], 'entry')}; `cachectl verify --repair` sets them aside", "red"
        )
    for flag, size in found["freeable"].items():
        if size:
            output.say(f"`cachectl prune --{flag}` would free {format_size(size)}")


def _print_cache(cache: dict[str, Any]) -> None:
    remarks = [
        cache["source"],
        *([] if cache["written"] else ["read only"]),
        *([] if cache["entries"] else ["empty"]),
    ]
    output.say(f"{cache['name']:10}{output.short_path(cache['path'])} ({', '.join(remarks)})", "bold")
    for kind in cache["kinds"]:
        files = count(kind["files"], "file") if kind["files"] else ""
        numbers = f"{kind['entries']:>8,}  {format_size(kind['size']):>8}  {files:>14}"
        output.say(f"{kind['kind']:19}{kind['producer'] or '':22}{numbers}".rstrip(), indent=2)
    if cache["damaged"]:
        output.say(f"{cache['damaged']:,} damaged or incomplete", "red", indent=2)
    if cache["leftovers"]:
        output.say(f"{count(cache['leftovers'], 'leftover')} of unfinished or failed writes", "dim", indent=2)
    if cache["unknown"]:
        names = ", ".join(path.removeprefix(cache["path"] + "/")[:40] for path in cache["unknown_paths"][:3])
        output.say(f"{count(cache['unknown'], 'unknown item')} left alone, such as {names}", "dim", indent=2)


def ls(
    store: Store,
    selector: Selector,
    names: Names = None,
    state: InState = "live",
    sort: Annotated[str, typer.Option(metavar="FIELD", help=f"One of {', '.join(_ORDERS)}.")] = "name",
    group_by: Annotated[
        str | None, typer.Option(metavar="FIELD", help=f"Totals by {', '.join(_GROUPS)}.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the first N.")] = None,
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
    if group_by:
        _print_groups(entries, group_by, limit, as_json)
    elif as_json:
        output.print_json_array(map(entry_json, entries[:limit]))
    elif entries:
        render.print_entries(entries[:limit])
        shown = f"the first {limit} of " if limit is not None and limit < len(entries) else ""
        output.say(shown + render.total(entries), "dim")
    else:
        output.say("No entries." if selector else "No entries; `cachectl status` shows where cachectl looks.")


def _print_groups(entries: list[Entry], field: str, limit: int | None, as_json: bool) -> None:
    names = render.names_of(entries) if field == "kernel" else {}
    members = grouped(entries, (lambda entry: names[entry.kernel]) if names else attrgetter(field))
    groups: list[dict[str, Any]] = sorted(
        ({field: value} | totals_of(own) for value, own in members.items()), key=lambda g: -g["size"]
    )
    if as_json:
        output.print_json(groups[:limit])
        return
    rows = [
        (g[field] or "unknown", f"{g['entries']:,}", format_size(g["size"]), f"{g['files']:,}")
        for g in groups
    ]
    output.table([(field.upper(), "ENTRIES", "SIZE", "FILES"), *rows[:limit]], right=[1, 2, 3], header=True)


def show(
    store: Store,
    id: Annotated[
        str,
        typer.Argument(
            metavar="ID",
            help="An id prefix from `ls`, or a name with one entry.",
            autocompletion=kernel_names,
        ),
    ],
    state: InState = "live",
    file: Annotated[str | None, typer.Option(metavar="NAME", help="Print this file of the entry.")] = None,
    as_json: Json = False,
) -> None:
    """Show one entry: origin, files, related entries, candidates.

    \b
    Examples:
      cachectl show 1a2b3c4d
      cachectl show 1a2b3c4d --file device_kernel.cu
    """
    found = store.show(id, state=state)
    if file is not None:
        _print_file(found, file)
    elif as_json:
        output.print_json(found.to_json())
    else:
        _print_details(found)


def _print_file(found: Details, name: str) -> None:
    if name not in found.files:
        raise NoMatch(f"{found.entry.id[:8]} has no file {name}; it has {', '.join(found.files) or 'none'}")
    data = found.files[name].data
    if not sys.stdout.isatty():
        sys.stdout.buffer.write(data)
    elif b"\0" in data:
        raise UsageError(f"{name} is binary; send it to a file with >")
    else:
        for line in data.decode(errors="replace").expandtabs().splitlines():
            output.write(plain(line))


def _print_details(found: Details) -> None:
    entry = found.entry
    output.say(f"{entry.label}  {entry.kind}", "bold")
    fields = {
        "id": entry.id,
        "name": entry.name if entry.function else None,
        "function": entry.qualname and f"{entry.module}.{entry.qualname}",
        "source": entry.source and output.short_path(entry.source),
        "signature": entry.signature,
        "winner" if entry.config else "latency": render.winner(entry),
        "made by": entry.producer or "unknown",
        "made for": ", ".join(filter(None, [entry.arch, entry.gpu])),
        "created": iso_time(entry.created),
        "last used": iso_time(entry.last_used),
        "observed": format_config(
            {name: entry.fact(name) for name in _SHOWN_FACTS if entry.fact(name) is not None}
        ),
        "state": f"{entry.state}: {entry.problem}" if entry.problem else entry.state,
        "not checked": entry.unknown and f"it {entry.unknown}",
        "version": "superseded" if entry.superseded else None,
        "path": output.short_path(entry.path),
    }
    output.table([(name, value) for name, value in fields.items() if value], indent=2)
    if len(found.candidates) > 1:
        _print_candidates(found)
    if entry.files and found.files:
        output.say()
        output.say("Files", "bold")
        output.table(
            [(name, format_size(len(file.data))) for name, file in found.files.items()], right=[1], indent=2
        )
    if found.related:
        output.say()
        output.say("Related", "bold")
        render.print_entries(sorted(found.related, key=render.by_name)[:10], "  ")
        if len(found.related) > 10:
            output.say(f"... and {len(found.related) - 10} more", indent=2)


def _print_candidates(found: Details) -> None:
    candidates, margin = found.candidates, found.margin
    lead = (
        ""
        if margin is None
        else f": the winner is {abs(margin):.1%} {'behind' if margin < 0 else 'ahead of'} the next"
    )
    output.say()
    output.say(f"{count(len(candidates), 'candidate')}{lead}", "bold")
    varying = {n for c in candidates for n in c.config if c.config[n] != candidates[0].config.get(n)}
    slowest = max(candidate.latency_ms or 0 for candidate in candidates) or 1
    rows = [
        (
            "*" if config == found.entry.config else " ",
            format_latency(latency) or "failed",
            "#" * max(1, round(_BAR * latency / slowest)) if latency else "",
            format_config({name: value for name, value in config.items() if name in varying}),
        )
        for config, latency in candidates
    ]
    output.table(rows, right=[1])


def env(store: Store, as_json: Json = False) -> None:
    """Print shell lines that point the frameworks at these caches.

    They also turn the hooks on, so that Triton stores its tunings, and no stored tuning runs old code.

    \b
    Example:
      eval "$(cachectl env --root /scratch/kernels)"
    """
    variables = store.env()
    if as_json:
        output.print_json({name: value for name, value in variables.items() if value is not None})
        return
    for name, value in variables.items():
        print(f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}")
