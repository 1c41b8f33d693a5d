"""One entry in full, as `cachectl show` prints it."""

from __future__ import annotations

from cachectl.entry import iso_time
from cachectl.operations.details import Details
from cachectl.reports import terminal
from cachectl.reports.entries import by_name, print_entries, winner
from cachectl.units import count, format_config, format_latency, format_size

_SHOWN_FACTS = ("contended", "validated", "shortlisted", "sm_count", "build")
_BAR = 12


def print_details(found: Details) -> None:
    entry = found.entry
    terminal.say(f"{entry.label}  {entry.kind}", "bold")
    fields = {
        "id": entry.id,
        "name": entry.name if entry.function else None,
        "function": entry.qualname and f"{entry.module}.{entry.qualname}",
        "source": entry.source and terminal.short_path(entry.source),
        "signature": entry.signature,
        "winner" if entry.config else "latency": winner(entry),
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
        "path": terminal.short_path(entry.path),
    }
    terminal.table([(name, value) for name, value in fields.items() if value], indent=2)
    if len(found.candidates) > 1:
        _print_candidates(found)
    if entry.files and found.files:
        terminal.say()
        terminal.say("Files", "bold")
        terminal.table(
            [(name, format_size(len(file.data))) for name, file in found.files.items()], right=[1], indent=2
        )
    if found.related:
        terminal.say()
        terminal.say("Related", "bold")
        print_entries(sorted(found.related, key=by_name)[:10], "  ")
        if len(found.related) > 10:
            terminal.say(f"... and {len(found.related) - 10} more", indent=2)


def _print_candidates(found: Details) -> None:
    candidates, margin = found.candidates, found.margin
    lead = (
        ""
        if margin is None
        else f": the winner is {abs(margin):.1%} {'behind' if margin < 0 else 'ahead of'} the next"
    )
    terminal.say()
    terminal.say(f"{count(len(candidates), 'candidate')}{lead}", "bold")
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
    terminal.table(rows, right=[1])
