"""A diff as Markdown for a pull request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cachectl.entry import Entry
from cachectl.operations.diff import Diff
from cachectl.reports import terminal
from cachectl.reports.diff import code_change, config_change, kernel_names_of, latency_change, summary_of
from cachectl.reports.entries import label_of, winner
from cachectl.units import plain

_MARKDOWN_ROWS = 50  # a pull request comment holds 65,536 characters


def print_markdown(result: Diff) -> None:
    names = kernel_names_of(result)

    def identity(entry: Entry) -> list[str]:
        return [_cell(label_of(entry, names)), entry.kind, _cell(entry.signature)]

    terminal.write(f"**Kernel caches:** {summary_of(result)}")
    header = ["Kernel", "Kind", "Signature"]
    changed = [
        [*identity(c.b), _cell(config_change(c)), latency_change(c), _cell(code_change(c))]
        for c in result.changed
    ]
    _print_table("Changed", [*header, "Config", "Latency", "Code"], changed)
    for title, entries in (("Added", result.added), ("Removed", result.removed)):
        _print_table(title, [*header, "Winner"], [[*identity(e), _cell(winner(e))] for e in entries])
    for text in list(result.sources.values())[:_MARKDOWN_ROWS]:
        fence = "`" * max(3, _longest_backticks(text) + 1)
        terminal.write("\n".join(["", f"{fence}diff", *map(plain, text.expandtabs().splitlines()), fence]))


def _print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        terminal.write(f"\n### {title}\n")
        for row in [header, ["---"] * len(header), *rows[:_MARKDOWN_ROWS]]:
            terminal.write(f"| {' | '.join(row)} |")
    if len(rows) > _MARKDOWN_ROWS:
        terminal.write(f"\nAnd {len(rows) - _MARKDOWN_ROWS:,} more.")


def _cell(text: str | None) -> str:
    """As a code span, where no markup, HTML, link or @mention acts."""
    if not text:
        return ""
    text = plain(text).replace("\\|", "\\ |").replace("|", "\\|")
    fence = "`" * (_longest_backticks(text) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
