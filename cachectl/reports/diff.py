"""A diff as text for the terminal."""

from __future__ import annotations

from cachectl.operations.diff import Diff, Gate
from cachectl.reports import diff_words, terminal
from cachectl.reports.entries import ShortNames, label_of, print_entries, signature_of
from cachectl.units import plain


def print_diff(result: Diff) -> None:
    names = diff_words.kernel_names_of(result)
    shown: set[str] = set()  # a tuning and its winning kernel have one source diff
    for change in result.changed:
        entry, title = change.b, f"{label_of(change.b, names)}  {signature_of(change.b)}"
        terminal.say(f"~ {entry.id[:8]}  {entry.kind}  {title}".rstrip(), "bold")
        speed = None if "latency" not in change.what else "red" if change.is_slower else "green"
        styles = {"latency": speed, "cause": "yellow"}
        for label, text in (
            diff_words.details_of(change) | {"cause": diff_words.cause_summary(change)}
        ).items():
            for number, line in enumerate(
                terminal.wrapped(plain(text), terminal.width() - 15) if text else ()
            ):
                terminal.write(
                    "    " + terminal.styled(f"{'' if number else label:11}{line}", styles.get(label))
                )
        if (source := result.sources.get(entry.id, "")) not in shown:
            shown.add(source)
            for line in source.expandtabs().splitlines():
                terminal.write(
                    "    " + terminal.styled(plain(line), {"+": "green", "-": "red"}.get(line[:1]))
                )
    print_entries(result.added, "+ ", names)
    print_entries(result.removed, "- ", names)
    terminal.say(diff_words.summary_of(result))
    if result.gate:
        _print_gate(result.gate, names)


def _print_gate(gate: Gate, names: ShortNames) -> None:
    for reason, labels, more in diff_words.not_compared(gate, names):
        rest = f" and {more:,} more" if more else ""
        terminal.say(f"Not compared, as it {reason}: {', '.join(labels)}{rest}")
    style = {"slower": "red", "undecided": "yellow", "passed": "green"}[gate.verdict]
    terminal.say(diff_words.gate_summary(gate), style)
