"""`cachectl log`."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli.options import Json
from cachectl.reports import terminal
from cachectl.reports.log import print_log
from cachectl.store.history.records import undone_ids


def log(
    store: Store,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only the newest N.")] = None,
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
        terminal.print_json(
            [record.to_json() | {"undone": record.id in undone} for record in records[:limit]]
        )
    elif records:
        print_log(records[:limit], undone)
    else:
        terminal.say("No history yet; `cachectl snapshot` starts it.")
