"""Moving entries in and out: export, import, invalidate."""

import os
from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.options import DryRun, InState, Json, NameOption, Names, OnConflict, Yes, waits_for_locks
from cachectl.errors import UsageError
from cachectl.select import Selector
from cachectl.store.invalidate import covers_several_kernels
from cachectl.store.merge import ALREADY_THERE
from cachectl.store.plan import Plan
from cachectl.units import count, format_size


def export(
    store: Store,
    selector: Selector,
    names: Names = None,
    to: Annotated[str, typer.Option(metavar="FORMAT", help="The format: parquet.")] = "parquet",
    path: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="The bundle.")
    ] = "kernel-cache.parquet",
    no_files: Annotated[
        bool, typer.Option("--no-files", help="Leave out the contents: for analysis only.")
    ] = False,
    state: InState = "live",
    as_json: Json = False,
) -> None:
    """Write entries to one Parquet bundle.

    \b
    Examples:
      cachectl export --to parquet
      cachectl export --used-by last -o needed.parquet
    """
    if to != "parquet":
        raise UsageError(f"--to takes the format, parquet, not {to!r}; -o names the file")
    would_replace = os.path.isfile(path) and os.path.getsize(path) > 0
    done = store.export(path, selector, state=state, files=not no_files, allow_empty=not would_replace)
    if as_json:
        output.print_json(done.to_json())
    else:
        sizes = f"{format_size(done.size)} packed into {format_size(done.file_size)}"
        output.say(f"Exported {count(done.entries, 'entry')} to {path}: {sizes}.")
    if done.damaged:
        output.note(f"left out {count(len(done.damaged), 'damaged entry')}; `cachectl verify` names them")
    if state == "live" and done.entries and not selector:
        # A job that pointed one framework elsewhere would otherwise ship half a cache unnoticed.
        lacking = [
            store.locations.cache(f) for f in ("tilelang", "triton", "flaggems") if f not in done.families
        ]
        if places := [f"{cache.family} ({output.short_path(cache.path)})" for cache in lacking]:
            output.note(f"the bundle holds nothing of {' or '.join(places)}")


def advise_on_import(store: Store, plan: Plan) -> None:
    """Say what else the frameworks need before they use what was imported."""
    arrived = plan.incoming + [entry for entry, reason in plan.skipped if reason == ALREADY_THERE]
    kinds = set() if os.environ.get("CACHECTL_MODE") else {entry.kind for entry in arrived}
    if "triton-autotune" in kinds and os.environ.get("TRITON_CACHE_AUTOTUNING") != "1":
        plan.notes.append(
            "Triton ignores stored tunings unless the hooks are on, as after `cachectl env`, "
            "or TRITON_CACHE_AUTOTUNING=1 is set"
        )
    if "tilelang-autotune" in kinds:
        plan.notes.append(
            "without the hooks, a stored tilelang tuning runs its old code after an edit to a helper; "
            "use `cachectl run` or `cachectl env`"
        )
    files = {entry.key.partition("/")[0] for entry in plan.incoming if entry.family == "flaggems"}
    for name in sorted(files) if not store.locations.cache("flaggems").file else ():
        if not name.startswith("TunedConfig"):
            plan.notes.append(f"FlagGems reads config_cache/{name} only if FLAGGEMS_DB_URL names it")


@waits_for_locks
def import_(
    store: Store,
    selector: Selector,
    files: Annotated[list[str], typer.Argument(metavar="FILE", help="Bundles.")],
    names: NameOption = None,
    on_conflict: OnConflict = "keep",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Merge bundles into the caches.

    A bundle holds code that the frameworks will run: import only what you trust.

    \b
    Example:
      cachectl import shard-*.parquet --on-conflict faster
    """
    plan = store.import_(files, selector, on_conflict=on_conflict, dry_run=dry_run)
    advise_on_import(store, plan)
    render.finish(plan, as_json)


@waits_for_locks
def invalidate(
    store: Store,
    selector: Selector,
    names: Names = None,
    only: Annotated[
        str | None, typer.Option(metavar="tuning", help="Tune again, but keep the binaries.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Drop a kernel from every layer of every cache.

    Its next call compiles and tunes it again. `cachectl undo` brings it back.

    \b
    Examples:
      cachectl invalidate vector_add
      cachectl invalidate 'mm_*' --only tuning
    """
    if only not in (None, "tuning"):
        raise UsageError(f"--only takes tuning, not {only!r}")
    question = "That name covers different kernels. Remove them all?"
    confirm = render.asking(question, lambda plan: covers_several_kernels(plan, selector), yes)
    render.finish(
        store.invalidate(selector, only_tuning=bool(only), dry_run=dry_run, confirm=confirm), as_json
    )
