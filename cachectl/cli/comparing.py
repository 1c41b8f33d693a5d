"""The `diff` command, for terminals and for pull requests."""

import os
import re
from collections.abc import Sequence
from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.options import Json, NameOption, snapshot_names
from cachectl.entry import Entry
from cachectl.errors import CheckFailed, NoMatch, UsageError
from cachectl.select import Selector, is_id
from cachectl.store.diff import Changed, Diff
from cachectl.units import format_config, format_latency, plain

_MARKDOWN_ROWS = 50  # a pull request comment holds 65,536 characters


def diff(
    store: Store,
    selector: Selector,
    a: Annotated[str, typer.Argument(metavar="A", help="The earlier state.", autocompletion=snapshot_names)],
    b: Annotated[
        str, typer.Argument(metavar="B", help="The later state.", autocompletion=snapshot_names)
    ] = "live",
    names: NameOption = None,
    threshold: Annotated[
        str, typer.Option(metavar="SHARE", help="Latencies this close are the same.")
    ] = "15%",
    source: Annotated[bool, typer.Option("--source", help="Show how the generated source differs.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown for a pull request.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 3 on a difference.")] = False,
    as_json: Json = False,
) -> None:
    """Compare two states: code, winners and latencies, worst first.

    A state is a snapshot, bundle, root, cache, single file or remote, or `live`. Superseded entries are
    left out. A and B may also be the ids of two entries.

    \b
    Examples:
      cachectl diff before-upgrade
      cachectl diff main.parquet pr.parquet --markdown --check
    """
    if markdown and as_json:
        raise UsageError("choose one of --markdown and --json")
    is_word = b != "live" and b.isidentifier() and not (is_id(a) and is_id(b))
    if is_word and not os.path.exists(b) and not any(b in (r.name, r.short_id) for r in store.log()):
        raise NoMatch(f"{b} is neither a snapshot nor a file; to compare only that kernel, pass --name {b}")
    result = store.diff(a, b, selector, threshold=_parse_share(threshold), sources=source, check=check)
    if as_json:
        output.print_json(result.to_json())
    elif markdown:
        _print_markdown(result)
    else:
        _print_text(result)
    if check and result:
        raise CheckFailed(f"{a} and {b} differ: {_summary(result)}")


def _parse_share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text.strip())
    # A bare 15 could mean 15% or 1500%.
    if not match or (not match[2] and float(match[1]) > 1):
        raise UsageError(f"write --threshold as 15% or 0.15, not {text!r}")
    return float(match[1]) / (100 if match[2] else 1)


def _summary(result: Diff) -> str:
    numbers = (len(result.changed), len(result.added), len(result.removed), result.same)
    return "{:,} changed, {:,} added, {:,} removed, {:,} the same".format(*numbers)


def _config_change(change: Changed) -> str:
    if "config" not in change.what:
        return ""
    old, new = change.a.config or {}, change.b.config or {}
    differing = [name for name in old | new if old.get(name) != new.get(name)]
    return " -> ".join(
        format_config({n: side[n] for n in differing if n in side}) or "none" for side in (old, new)
    )


def _latency_change(change: Changed) -> str:
    if change.ratio in (None, 1):
        return ""
    return f"{format_latency(change.a.latency_ms)} -> {format_latency(change.b.latency_ms)} ({change.ratio:.2f}x)"


def _code_change(change: Changed) -> str:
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


def _names(result: Diff) -> render.Names:
    return render.names_of([*(change.b for change in result.changed), *result.added, *result.removed])


def _print_text(result: Diff) -> None:
    names = _names(result)
    for change in result.changed:
        entry, title = change.b, f"{render.label_of(change.b, names)}  {render.signature_of(change.b)}"
        output.say(f"~ {entry.id[:8]}  {entry.kind}  {title}".rstrip(), "bold")
        speed = None if "latency" not in change.what else "red" if (change.ratio or 0) > 1 else "green"
        lines = (
            ("config", _config_change, None),
            ("latency", _latency_change, speed),
            ("code", _code_change, None),
        )
        for label, describe, style in lines:
            if text := describe(change):
                output.say(f"{label:9}{text}", style, indent=4)
        for line in result.sources.get(entry.id, "").expandtabs().splitlines():
            output.write("    " + output.styled(plain(line), {"+": "green", "-": "red"}.get(line[:1])))
    render.print_entries(result.added, "+ ", names)
    render.print_entries(result.removed, "- ", names)
    output.say(_summary(result))


def _cell(text: str | None) -> str:
    """As a code span, where no markup, HTML, link or @mention acts."""
    if not text:
        return ""
    text = plain(text).replace("\\|", "\\ |").replace("|", "\\|")
    fence = "`" * (_longest_backticks(text) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        output.write(f"\n### {title}\n")
        for row in [header, ["---"] * len(header), *rows[:_MARKDOWN_ROWS]]:
            output.write(f"| {' | '.join(row)} |")
    if len(rows) > _MARKDOWN_ROWS:
        output.write(f"\nAnd {len(rows) - _MARKDOWN_ROWS:,} more.")


def _print_markdown(result: Diff) -> None:
    names = _names(result)

    def identity(entry: Entry) -> list[str]:
        return [_cell(render.label_of(entry, names)), entry.kind, _cell(entry.signature)]

    output.write(f"**Kernel caches:** {_summary(result)}")
    header = ["Kernel", "Kind", "Signature"]
    changed = [
        [*identity(c.b), _cell(_config_change(c)), _latency_change(c), _cell(_code_change(c))]
        for c in result.changed
    ]
    _print_table("Changed", [*header, "Config", "Latency", "Code"], changed)
    for title, entries in (("Added", result.added), ("Removed", result.removed)):
        _print_table(title, [*header, "Winner"], [[*identity(e), _cell(render.winner(e))] for e in entries])
    for text in list(result.sources.values())[:_MARKDOWN_ROWS]:
        fence = "`" * max(3, _longest_backticks(text) + 1)
        output.write("\n".join(["", f"{fence}diff", *map(plain, text.expandtabs().splitlines()), fence]))
