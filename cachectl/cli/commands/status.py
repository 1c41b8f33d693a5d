"""`cachectl status`."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli.options import InRemote, Json
from cachectl.errors import UsageError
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
    remote: InRemote = None,
    as_json: Json = False,
) -> None:
    """Show the settings, where each cache is, and what it holds.

    \b
    Examples:
      cachectl status
      cachectl status --in s3://bucket/kernels
    """
    if remote is not None:
        from cachectl.reports.remote import print_remote_status

        if duplicates or freeable:
            raise UsageError(
                "--duplicates and --freeable are for local caches; `prune --in URL -n` counts there"
            )
        (terminal.print_json if as_json else print_remote_status)(store.remote_status(remote))
        return
    found = store.status(duplicates=duplicates, freeable=freeable)
    if as_json:
        terminal.print_json(found)
    else:
        print_status(found)
