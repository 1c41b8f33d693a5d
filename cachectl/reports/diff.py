"""A diff as text for the terminal."""

from __future__ import annotations

from cachectl.operations.diff import Changed, Diff
from cachectl.reports import terminal
from cachectl.reports.entries import ShortNames, label_of, names_of, print_entries, signature_of
from cachectl.units import format_config, format_latency, plain


def summary_of(result: Diff) -> str:
    numbers = (len(result.changed), len(result.added), len(result.removed), result.same)
    return "{:,} changed, {:,} added, {:,} removed, {:,} the same".format(*numbers)


def config_change(change: Changed) -> str:
    if "config" not in change.what:
        return ""
    old, new = change.a.config or {}, change.b.config or {}
    differing = [name for name in old | new if old.get(name) != new.get(name)]
    return " -> ".join(
        format_config({n: side[n] for n in differing if n in side}) or "none" for side in (old, new)
    )


def latency_change(change: Changed) -> str:
    if change.ratio in (None, 1):
        return ""
    return f"{format_latency(change.a.latency_ms)} -> {format_latency(change.b.latency_ms)} ({change.ratio:.2f}x)"


def code_change(change: Changed) -> str:
    a, b = change.a, change.b
    if a.state != b.state:
        return f"{a.state} -> {b.state}"
    code = "differs" if "code" in change.what else "the same" if a.code and b.code else ""
    if "compiler" not in change.what:
        return code if "code" in change.what else ""
    compiler = (
        "another compiler"
        if a.producer == b.producer
        else f"{a.producer or 'unknown'} -> {b.producer or 'unknown'}"
    )
    return ", ".join(filter(None, [code, compiler]))


def kernel_names_of(result: Diff) -> ShortNames:
    return names_of([*(change.b for change in result.changed), *result.added, *result.removed])


def print_diff(result: Diff) -> None:
    names = kernel_names_of(result)
    for change in result.changed:
        entry, title = change.b, f"{label_of(change.b, names)}  {signature_of(change.b)}"
        terminal.say(f"~ {entry.id[:8]}  {entry.kind}  {title}".rstrip(), "bold")
        speed = None if "latency" not in change.what else "red" if (change.ratio or 0) > 1 else "green"
        lines = (
            ("config", config_change, None),
            ("latency", latency_change, speed),
            ("code", code_change, None),
        )
        for label, describe, style in lines:
            if text := describe(change):
                terminal.say(f"{label:9}{text}", style, indent=4)
        for line in result.sources.get(entry.id, "").expandtabs().splitlines():
            terminal.write("    " + terminal.styled(plain(line), {"+": "green", "-": "red"}.get(line[:1])))
    print_entries(result.added, "+ ", names)
    print_entries(result.removed, "- ", names)
    terminal.say(summary_of(result))
