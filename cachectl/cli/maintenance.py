"""Looking after a cache: prune, verify, lock."""

import os
from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.options import DryRun, InState, Json, Names, Yes, takes_a_command, waits_for_locks
from cachectl.errors import CheckFailed, UsageError
from cachectl.processes import run_to_the_end
from cachectl.select import Selector
from cachectl.store.locks import describe_holder
from cachectl.store.plan import Plan
from cachectl.store.verify import Verification
from cachectl.units import count, format_size


@waits_for_locks
def prune(
    store: Store,
    selector: Selector,
    names: Names = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink to this, such as 10GB.")
    ] = None,
    max_files: Annotated[int | None, typer.Option(min=0, metavar="N", help="Shrink to N files.")] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Other versions of the compilers installed here.")
    ] = False,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Unfinished writes over an hour old.")
    ] = False,
    history: Annotated[
        str | None, typer.Option(metavar="AGE", help="Older undo records, unnamed snapshots and run logs.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Free space for good: no copy is kept.

    The selector and --stale say which entries may go. With a budget, only as many of those go as it
    takes for the rest of them to fit, least recently used first.

    \b
    Examples:
      cachectl prune --max-size 10GB --dry-run
      cachectl prune --stale --leftovers --history 30d -y
    """

    def confirm(plan: Plan) -> None:
        if not (yes or plan.is_empty or output.is_interactive()):
            size = sum(entry.size for entry in plan.remove) + sum((plan.leftovers | plan.expired).values())
            what = f"{count(len(plan.remove), 'entry')} and free {format_size(size)}"
            raise UsageError(f"this would delete {what} for good; pass -y to do it, or -n to see the list")
        render.asking("Delete for good?", lambda plan: not plan.is_empty, yes)(plan)

    plan = store.prune(
        selector,
        max_size=max_size,
        max_files=max_files,
        stale=stale,
        leftovers=leftovers,
        history=history,
        dry_run=dry_run,
        confirm=confirm,
    )
    render.finish(plan, as_json)


@waits_for_locks
def verify(
    store: Store,
    selector: Selector,
    names: Names = None,
    state: InState = "live",
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what can be mended, and set the rest aside.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Read every entry and report damage, with exit 3.

    `cachectl undo` takes a repair back.

    \b
    Examples:
      cachectl verify --repair
      cachectl verify --in kernel-cache.parquet
    """
    result = store.verify(selector, state=state, repair=repair, dry_run=dry_run)
    if as_json:
        output.print_json(result.to_json())
    else:
        _print_verification(result)
    if result.repair:
        render.conclude(result.repair)
    if result.problems and not (result.repair and result.repair.applied):
        advice = "; `cachectl verify --repair` mends them or sets them aside" if state == "live" else ""
        raise CheckFailed(f"found {count(len(result.problems), 'problem')}{advice}")


def _print_verification(result: Verification) -> None:
    for entry, path, problem in result.problems:
        if entry:
            output.say(f"{entry.id[:8]}  {entry.kind}  {entry.label}", "bold")
        output.say(problem, "red", indent=2)
        output.say(output.short_path(path), "dim", indent=2)
    output.say(f"Checked {count(result.checked, 'entry')}: {count(len(result.problems), 'problem')}.")
    if result.structure_only:
        output.say(f"{count(result.structure_only, 'entry')} without checksums: structure checked only.")
    if result.repair and result.problems:
        render.print_plan(result.repair)


@takes_a_command
@waits_for_locks
def lock(
    store: Store,
    command: Annotated[list[str] | None, typer.Argument(metavar="CMD", help="The command to run.")] = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Let other shared holders run at the same time.")
    ] = False,
    status: Annotated[bool, typer.Option("--status", help="Name the holders of all locks.")] = False,
    as_json: Json = False,
) -> None:
    """Run a command while no other cachectl changes the caches.

    A cachectl that the command starts passes the lock. The frameworks themselves do not wait for it.

    \b
    Examples:
      cachectl lock --shared -- python train.py
      cachectl lock --status
    """
    if status == bool(command):
        raise UsageError("give a command after --, or --status")
    if command:
        with store.lock(shared=shared) as variables:
            raise typer.Exit(run_to_the_end(command, os.environ | variables))
    holders = store.lock_status()
    if as_json:
        output.print_json(holders)
        return
    for holder in holders:
        mode = "shared" if holder.get("shared") else "exclusive"
        output.say(f"{holder.get('name')} lock, {mode}, since {holder.get('since')}", "bold")
        output.say(describe_holder(holder), indent=2)
    if not holders:
        output.say("Nobody holds a lock.")
