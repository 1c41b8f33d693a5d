"""A diff as Markdown for a pull request."""

from __future__ import annotations

import re
from collections.abc import Sequence

from cachectl.entry import Entry
from cachectl.operations.diff import Changed, Diff, Gate
from cachectl.reports import diff_words, terminal
from cachectl.reports.entries import ShortNames, label_of, winner
from cachectl.units import plain

_MARKDOWN_ROWS = 50  # a pull request comment holds 65,536 characters


def print_markdown(result: Diff) -> None:
    names = diff_words.kernel_names_of(result)

    def identity(entry: Entry) -> list[str]:
        return [_cell(label_of(entry, names)), entry.kind, _cell(entry.signature)]

    terminal.write(f"**Kernel caches:** {diff_words.summary_of(result)}")
    if result.gate:
        _print_gate(result.gate, names)
    header = ["Kernel", "Kind", "Signature"]
    changed = [[*identity(change.b), *_change_cells(change)] for change in result.changed]
    _print_table("Changed", [*header, "Config", "Latency", "Code", "Cause"], changed)
    for title, entries in (("Added", result.added), ("Removed", result.removed)):
        _print_table(title, [*header, "Winner"], [[*identity(e), _cell(winner(e))] for e in entries])
    for text in list(filter(None, dict.fromkeys(result.sources.values())))[:_MARKDOWN_ROWS]:
        fence = "`" * max(3, _longest_backticks(text) + 1)
        terminal.write("\n".join(["", f"{fence}diff", *map(plain, text.expandtabs().splitlines()), fence]))


def _print_gate(gate: Gate, names: ShortNames) -> None:
    terminal.write(f"\n**{diff_words.gate_summary(gate)}**")
    lines = [_cell(gate.problem)] if gate.verdict == "undecided" else []
    lines += diff_words.not_compared(gate, names, _cell)
    if lines:
        terminal.write("\n" + "\n".join(f"- {line}" for line in lines))


def _change_cells(change: Changed) -> list[str]:
    details = diff_words.details_of(change)
    config, latency, code = (details.pop(label, "") for label in ("config", "latency", "code"))
    cause = [diff_words.cause_summary(change), *(f"{label} {_cell(text)}" for label, text in details.items())]
    return [_cell(config), latency, _cell(code), "; ".join(filter(None, cause))]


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
