"""`cachectl status`."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli.options import Json
from cachectl.reports import terminal
from cachectl.reports.status import print_status


def status(
    store: Store,
    duplicates: Annotated[
        bool, typer.Option("--duplicates", help="Also read every kernel to count duplicates.")
    ] = False,
    freeable: Annotated[
        bool,
        typer.Option("--freeable", help="Count losing candidates and old versions even in a large cache."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Show where each cache is and what it holds.

    \b
    Example:
      cachectl status
    """
    found = store.status(duplicates=duplicates, freeable=freeable)
    if as_json:
        terminal.print_json(found)
    else:
        print_status(found)
