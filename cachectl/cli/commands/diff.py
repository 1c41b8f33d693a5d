"""`cachectl diff`."""

import os
import re
from typing import Annotated

import typer

from cachectl.api import Store
from cachectl.cli.options import Json, NameOption, snapshot_names
from cachectl.errors import CheckFailed, NoMatch, UsageError
from cachectl.reports import terminal
from cachectl.reports.diff import print_diff, summary_of
from cachectl.reports.diff_markdown import print_markdown
from cachectl.select import Selector, is_id


def diff(
    store: Store,
    selector: Selector,
    a: Annotated[str, typer.Argument(metavar="A", help="The earlier state.", autocompletion=snapshot_names)],
    b: Annotated[
        str, typer.Argument(metavar="B", help="The later state.", autocompletion=snapshot_names)
    ] = "live",
    names: NameOption = None,
    threshold: Annotated[
        str, typer.Option(metavar="SHARE", help="Ignore latency changes up to this share.")
    ] = "15%",
    source: Annotated[bool, typer.Option("--source", help="Show how the generated source differs.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown for a pull request.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 3 on a difference.")] = False,
    as_json: Json = False,
) -> None:
    """Compare two states: code, winners and latencies, worst first.

    A state is a snapshot, bundle, root, cache, single file or remote, or `live`. Superseded entries are
    left out. A and B may also be the ids of two entries.

    \b
    Examples:
      cachectl diff before-upgrade
      cachectl diff main.parquet pr.parquet --markdown --check
    """
    if markdown and as_json:
        raise UsageError("choose one of --markdown and --json")
    is_word = b != "live" and b.isidentifier() and not (is_id(a) and is_id(b))
    if is_word and not os.path.exists(b) and not any(b in (r.name, r.short_id) for r in store.log()):
        raise NoMatch(f"{b} is neither a snapshot nor a file; to compare only that kernel, pass --name {b}")
    result = store.diff(a, b, selector, threshold=_parse_share(threshold), sources=source, check=check)
    if as_json:
        terminal.print_json(result.to_json())
    elif markdown:
        print_markdown(result)
    else:
        print_diff(result)
    if check and result:
        raise CheckFailed(f"{a} and {b} differ: {summary_of(result)}")


def _parse_share(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", text.strip())
    # A bare 15 could mean 15% or 1500%.
    if not match or (not match[2] and float(match[1]) > 1):
        raise UsageError(f"write --threshold as 15% or 0.15, not {text!r}")
    return float(match[1]) / (100 if match[2] else 1)
