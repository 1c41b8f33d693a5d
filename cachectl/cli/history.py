"""Going back: snapshot, log, restore, undo."""

import time
from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.options import DryRun, Json, Names, Yes, operation_ids, snapshot_names, waits_for_locks
from cachectl.errors import UsageError
from cachectl.select import Selector
from cachectl.store.history import SNAPSHOT, Record
from cachectl.store.history.records import undone_ids
from cachectl.store.history.undo import CHANGED_SINCE
from cachectl.units import count, format_size

Force = Annotated[bool, typer.Option("--force", help="Also if it was of other caches than these.")]
Partial = Annotated[bool, typer.Option("--partial", help="Do without contents that history has lost.")]


@waits_for_locks
def snapshot(
    store: Store,
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A named snapshot never expires.", autocompletion=snapshot_names),
    ] = None,
    message: Annotated[str, typer.Option("-m", "--message", metavar="TEXT", help="A note for the log.")] = "",
    delete: Annotated[bool, typer.Option("--delete", help="Drop the snapshot NAME.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Drop it also if it is of other caches.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Save the state of the caches. Only what history lacks is stored.

    \b
    Example:
      cachectl snapshot before-upgrade -m 'tilelang 0.1.13'
    """
    if delete:
        if name is None:
            raise UsageError("--delete needs the snapshot's name; `cachectl log` shows them")
        render.finish(store.delete_snapshot(name, force=force, dry_run=dry_run), as_json)
        return
    record = store.snapshot(name, message, dry_run=dry_run)
    if as_json:
        output.print_json(record.to_json())
    else:
        what = f"{count(record.entries, 'entry')} ({format_size(record.size)})"
        output.say(f"{'Would save' if dry_run else 'Saved'} {what} as {record.name}.")


def log(
    store: Store,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the newest N.")] = None,
    as_json: Json = False,
) -> None:
    """List snapshots and operations, newest first.

    \b
    Example:
      cachectl log --limit 10
    """
    records = store.log()
    undone = undone_ids(records)
    if as_json:
        output.print_json([record.to_json() | {"undone": record.id in undone} for record in records[:limit]])
    elif records:
        rows = [_row(record, record.id in undone) for record in records[:limit]]
        output.table([("ID", "WHEN", "WHO", "WHAT", "ENTRIES"), *rows], header=True)
    else:
        output.say("No history yet; `cachectl snapshot` starts it.")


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


@waits_for_locks
def restore(
    store: Store,
    selector: Selector,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A snapshot.", autocompletion=snapshot_names)],
    names: Names = None,
    partial: Partial = False,
    force: Force = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Bring the caches, or the selected entries, back to a snapshot.

    Entries made since are removed. `cachectl undo` takes it back.

    \b
    Examples:
      cachectl restore before-upgrade
      cachectl restore before-upgrade vector_add
    """
    confirm = render.asking("Go on?", lambda plan: plan.remove, yes)
    render.finish(
        store.restore(name, selector, partial=partial, force=force, dry_run=dry_run, confirm=confirm), as_json
    )


@waits_for_locks
def undo(
    store: Store,
    operation: Annotated[
        str | None,
        typer.Argument(metavar="OPERATION", help="Its id in `cachectl log`.", autocompletion=operation_ids),
    ] = None,
    partial: Partial = False,
    force: Force = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Take back the last change to these caches, or the one named.

    Run it again for the change before. An entry that has changed since is left as it is.

    \b
    Examples:
      cachectl undo
      cachectl undo 3f9c2a71 --dry-run
    """
    confirm = render.asking("Go on?", lambda plan: plan.notes, yes)
    plan = store.undo(operation, partial=partial, force=force, dry_run=dry_run, confirm=confirm)
    if changed := [entry for entry, reason in plan.skipped if reason == CHANGED_SINCE]:
        names = ", ".join(f"{entry.label} {entry.id[:8]}" for entry in changed[:5])
        plan.notes.append(f"left {count(len(changed), 'entry')} that changed since: {names}")
    if not as_json:
        output.say(f"{'Would undo' if dry_run else 'Undid'}: {plan.detail}")
    render.finish(plan, as_json)
