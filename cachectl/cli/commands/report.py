"""`cachectl report`."""

from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli.options import Html, Json
from cachectl.reports import terminal
from cachectl.reports.runs import print_report


def report(
    store: Store,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a prefix of it.")] = "last",
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Show a hooked run's cache hits, misses with reasons, and time.

    \b
    Examples:
      cachectl report
      cachectl report nightly-1234 --json
    """
    found = store.report(run)
    if html is not None:
        from cachectl.reports.html.report_page import write_report_page

        write_report_page(found, store.timeline(found["run"]), html)
    if as_json:
        terminal.print_json(found)
    else:
        print_report(found)
