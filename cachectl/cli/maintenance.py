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
from cachectl.store.history.files import REPAIR
from cachectl.store.locks import describe_holder
from cachectl.store.plan import Plan
from cachectl.store.verify import Problem, Verification
from cachectl.units import count, format_size

_UNKNOWN_SHOWN = 5


@waits_for_locks
def prune(
    store: Store,
    selector: Selector,
    names: Names = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shrink to this, such as 10GB.")
    ] = None,
    max_files: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Shrink to N files and directories.")
    ] = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Other versions of the compilers installed here.")
    ] = False,
    leftovers: Annotated[
        bool, typer.Option("--leftovers", help="Unfinished writes over an hour old.")
    ] = False,
    history: Annotated[
        str | None, typer.Option(metavar="AGE", help="Older undo records, unnamed snapshots and run logs.")
    ] = None,
    whole_store: Annotated[
        bool, typer.Option("--whole-store", help="With --history: those of other caches too.")
    ] = False,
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
        whole_store=whole_store,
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
    history: Annotated[
        bool, typer.Option("--history", help="Read the store's snapshots and undo records instead.")
    ] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend what can be mended, and set the rest aside.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Read every entry and report damage, with exit 3.

    `cachectl undo` takes a repair of the caches back.

    \b
    Examples:
      cachectl verify --repair
      cachectl verify --in kernel-cache.parquet
      cachectl verify --history
    """
    result = store.verify(selector, state=state, history=history, repair=repair, dry_run=dry_run)
    if as_json:
        output.print_json(result.to_json())
    else:
        _print_verification(result, history)
    if result.repair:
        render.conclude(result.repair)
    if result.repair and result.repair.applied:
        if result.remaining:
            _, path, problem = result.remaining[0]
            raise CheckFailed(f"could not mend {count(len(result.remaining), 'problem')}: {path}: {problem}")
    elif result.problems:
        advice = "; `cachectl verify --repair` mends them or sets them aside" if state == "live" else ""
        advice = f"; {REPAIR} mends what it can" if history else advice
        can_mend = history or any(problem.entry for problem in result.problems)
        raise CheckFailed(f"found {count(len(result.problems), 'problem')}{advice if can_mend else ''}")


def _print_problems(result: Verification, problems: list[Problem], style: str) -> None:
    for entry, path, problem in problems:
        if entry:
            output.say(f"{entry.id[:8]}  {entry.kind}  {entry.label}", "bold")
            output.say(problem, style, indent=2)
            output.say(output.short_path(path), "dim", indent=2)
        else:
            output.say(output.short_path(path), "bold")
            output.say(problem, style, indent=2)
        if affected := result.affects.get(path):
            output.say(f"affects {', '.join(affected)}", indent=2)


def _print_verification(result: Verification, is_of_history: bool) -> None:
    _print_problems(result, result.problems, "red")
    _print_problems(result, result.unknown[:_UNKNOWN_SHOWN], "yellow")
    checked = (
        f"history, with {count(result.checked, 'copy')}" if is_of_history else count(result.checked, "entry")
    )
    output.say(f"Checked {checked}: {count(len(result.problems), 'problem')}.")
    if result.structure_only:
        output.say(f"{count(result.structure_only, 'entry')} without checksums: structure checked only.")
    if result.unknown:
        output.say(
            f"{count(len(result.unknown), 'item')} that cachectl does not know: not checked, and left alone."
        )
    if result.repair and result.mended:
        output.say("Steps of the repair:" if result.repair.applied else "A repair would:")
        for step in result.mended:
            output.say(step, indent=2)
    elif result.repair and result.problems:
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
