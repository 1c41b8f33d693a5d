"""The `seed` command."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import render
from cachectl.cli.changing import advise_on_import
from cachectl.cli.options import DryRun, Json, OnConflict, Yes, waits_for_locks
from cachectl.select import Selector


@waits_for_locks
def seed(
    store: Store,
    selector: Selector,
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="A bundle, directory, zip or tar.")
    ],
    names: Annotated[
        list[str] | None, typer.Option("--name", metavar="NAME", help="Only these kernels.")
    ] = None,
    on_conflict: OnConflict = "keep",
    optional: Annotated[
        bool, typer.Option("--optional", help="Go on cold if there is nothing to get.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Warm the caches from bundles or raw caches, wherever they are packed.

    \b
    Example:
      cachectl seed artifact.zip --optional
    """
    plan = store.seed(sources, selector, on_conflict=on_conflict, optional=optional, dry_run=dry_run)
    advise_on_import(store, plan)
    render.finish(plan, as_json)
