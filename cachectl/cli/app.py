"""The Typer application: which commands there are, and in what order `--help` lists them."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from cachectl import __version__
from cachectl.cli import changing, comparing, fleet, history, listing, maintenance, running, seeding, warming
from cachectl.cli.options import as_command

COMMANDS = (
    listing.status,
    listing.ls,
    listing.show,
    listing.env,
    changing.export,
    changing.import_,
    seeding.seed,
    changing.invalidate,
    history.snapshot,
    history.log,
    history.restore,
    history.undo,
    comparing.diff,
    maintenance.prune,
    maintenance.verify,
    maintenance.lock,
    running.run,
    running.report,
    warming.warmup,
    fleet.push,
    fleet.pull,
)


class _InOrder(typer.core.TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cachectl {__version__}")
        raise typer.Exit


def _cachectl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Git for GPU kernel caches: tilelang, Triton and FlagGems as one store.

    \b
    Examples:
      cachectl ls
      cachectl export --to parquet
      cachectl seed kernel-cache.parquet
    """


def build(wanted: str | None = None) -> Any:
    """Building a command takes a few milliseconds, so where `wanted` is one, the others are left out."""
    named = {function.__name__.rstrip("_"): function for function in COMMANDS}
    app = typer.Typer(
        cls=_InOrder, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_cachectl)
    for name, function in ({wanted: named[wanted]} if wanted in named else named).items():
        settings = getattr(function, "context_settings", None)
        cls = getattr(function, "command_class", None)
        app.command(name, cls=cls, context_settings=settings)(as_command(function))
    return typer.main.get_command(app)
