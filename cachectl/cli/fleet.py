"""Exchanging entries with a remote: push, pull."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli import output, render
from cachectl.cli.changing import advise_on_import
from cachectl.cli.options import DryRun, InState, Json, Names, OnConflict, Yes, waits_for_locks
from cachectl.select import Selector
from cachectl.sources.addresses import shown

Url = Annotated[str, typer.Argument(metavar="URL", help="A directory, s3://BUCKET/PATH or gs://BUCKET/PATH.")]


def push(
    store: Store,
    selector: Selector,
    url: Url,
    names: Names = None,
    state: InState = "live",
    on_conflict: OnConflict = "faster",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Send a remote the entries that it lacks.

    Any number of machines can push at once. The first push makes the remote.

    \b
    Examples:
      cachectl push /shared/kernels
      cachectl push s3://bucket/kernels --used-by last
    """
    plan = store.push(url, selector, state=state, on_conflict=on_conflict, dry_run=dry_run)
    if not as_json:
        output.say(f"To {shown(url)}")
    render.finish(plan, as_json)


@waits_for_locks
def pull(
    store: Store,
    selector: Selector,
    url: Url,
    names: Names = None,
    on_conflict: OnConflict = "keep",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Fetch the entries that are missing here from a remote.

    It takes them all, where `cachectl seed URL` takes those that fit this machine.

    \b
    Example:
      cachectl pull s3://bucket/kernels --kind triton
    """
    plan = store.pull(url, selector, on_conflict=on_conflict, dry_run=dry_run)
    advise_on_import(store, plan)
    render.finish(plan, as_json)
