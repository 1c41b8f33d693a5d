"""Entries and plans as people read them."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout

import typer

from cachectl.cli import output
from cachectl.cli.output import length, pad, styled
from cachectl.entry import KINDS, Entry
from cachectl.errors import CachectlError
from cachectl.names import KernelName, short_names
from cachectl.store.plan import Plan
from cachectl.units import count, format_age, format_config, format_latency, format_size, plain

_PREVIEW_ROWS = 20

Names = dict[KernelName, str]


def by_name(entry: Entry) -> tuple[str, ...]:
    return (
        entry.function or entry.name or "",
        str(entry.kernel.identity) if entry.facts else "",
        entry.kind,
        entry.arguments or "",
        entry.signature or "",
        entry.id,
    )


def signature_of(entry: Entry) -> str:
    """The signature, unless the label already says it."""
    return entry.signature if entry.signature and entry.signature != entry.arguments else ""


def winner(entry: Entry) -> str:
    return "  ".join(filter(None, [format_latency(entry.latency_ms), format_config(entry.config)]))


def label_of(entry: Entry, names: Names) -> str:
    """`Entry.label`, with the kernel's name as `names_of` gave it."""
    name = names[entry.kernel]
    return f"{name}({entry.arguments})" if entry.function and entry.arguments is not None else name


def names_of(entries: Iterable[Entry]) -> Names:
    return short_names(entry.kernel for entry in entries)


def print_entries(entries: Sequence[Entry], prefix: str = "", names: Names | None = None) -> None:
    """One line an entry. A winner, a problem, or a signature that does not fit goes on the next."""
    if not entries:
        return
    names = names or names_of(entries)
    now, kinds = time.time(), max(len(entry.kind) for entry in entries)
    lead = len(prefix) + 10
    titles = [(plain(label_of(entry, names)), plain(signature_of(entry))) for entry in entries]
    room = min(output.width() - lead - kinds - 16, max(length(a) + length(b) + 2 for a, b in titles))
    if not prefix:
        output.write(styled(f"{'ID':10}{'KIND':{kinds}}  {'KERNEL':{room}}  {'SIZE':>7}  AGE", "dim"))
    for entry, (label, signature) in zip(entries, titles, strict=True):
        below: list[tuple[str, str | None]] = []
        if length(label) > room:
            below.append((label, "bold"))
            label = names[entry.kernel].encode("ascii", "replace").decode()
            label = plain(label)[: room - 3] + "..."
        if length(label) + length(signature) + 2 > room:
            below.append((signature, None))
            signature = ""
        below += [
            (winner(entry), "cyan"),
            ("superseded" if entry.superseded else "", "dim"),
            (f"{entry.state}: {entry.problem}" if entry.state != "ok" else "", "red"),
        ]
        title = styled(label, "bold") + pad(f"  {signature}" if signature else "", room - length(label))
        age = "" if entry.created is None else format_age(now - entry.created)
        line = f"{prefix}{styled(entry.id[:8], 'yellow')}  {entry.kind:{kinds}}  {title}  {format_size(entry.size):>7}"
        output.write(f"{line}  {age:>3}".rstrip())
        for text, style in below:
            if text:
                output.say(text, style, indent=lead + 2)


def total(entries: Sequence[Entry]) -> str:
    return f"{count(len(entries), 'entry')} ({format_size(sum(entry.size for entry in entries))})"


def _print_kinds(entries: Sequence[Entry]) -> None:
    numbers = Counter(entry.kind for entry in entries)
    output.table([(f"{numbers[kind]:,}", kind) for kind in KINDS if kind in numbers], right=[0], indent=2)


def print_plan(plan: Plan, limit: int | None = None) -> None:
    """Before it is applied, with the entries themselves; afterwards, with their number by kind."""
    steps = (
        ("Added", "add", "+ ", plan.add),
        ("Replaced", "replace", "~ ", [new for _, new in plan.replace]),
        ("Removed", "remove", "- ", plan.remove),
    )
    for past, future, sign, entries in steps:
        if entries and plan.applied:
            output.say(f"{past} {total(entries)}:")
            _print_kinds(entries)
        elif entries:
            print_entries(sorted(entries, key=by_name)[:limit], sign)
            if limit and len(entries) > limit:
                output.say(f"... and {len(entries) - limit:,} more, which --dry-run lists", indent=2)
            output.say(f"Would {future} {total(entries)}.")
    for noun, sizes in (("leftover", plan.leftovers), ("history file", plan.expired)):
        if sizes:
            verb = "Deleted" if plan.applied else "Would delete"
            output.say(f"{verb} {count(len(sizes), noun)} ({format_size(sum(sizes.values()))}).")
    for reason, number in plan.reasons.items():
        output.say(f"Skipped {count(number, 'entry')}: {reason}.")
    if plan.conflicts:
        names = ", ".join(list(dict.fromkeys(theirs.label for _, theirs in plan.conflicts))[:5])
        output.say(f"{count(len(plan.conflicts), 'conflict')} ({names}); --on-conflict sets the rule.")
    if plan.is_empty and not (plan.skipped or plan.failed):
        output.say("Its entries are as they were before it." if plan.undoes else "Nothing to do.")


def finish(plan: Plan, as_json: bool) -> None:
    """Print a changing command's outcome, and end with an error if part of it failed."""
    if as_json:
        output.print_json(plan.to_json())
    else:
        print_plan(plan)
    conclude(plan)


def conclude(plan: Plan) -> None:
    for text in plan.notes:
        output.note(text)
    if plan.failed:
        for path, cause in plan.failed[1:_PREVIEW_ROWS]:
            output.note(f"{path}: {cause}")
        path, cause = plan.failed[0]
        raise CachectlError(f"{count(len(plan.failed), 'entry')} could not be changed: {path}: {cause}")


def asking(question: str, when: Callable[[Plan], object], yes: bool) -> Callable[[Plan], None]:
    """On a terminal, show the plan and ask first wherever `when` holds."""

    def confirm(plan: Plan) -> None:
        if not yes and output.is_interactive() and when(plan):
            with redirect_stdout(sys.stderr):
                print_plan(plan, _PREVIEW_ROWS)
                for text in plan.notes:
                    output.note(text)
                plan.notes.clear()
                if not typer.confirm(question, err=True):
                    raise CachectlError("stopped; nothing was changed")

    return confirm
