"""The Typer application: which commands there are, and how `--help` groups them."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import typer

from cachectl import __version__
from cachectl.cli.options import as_command
from cachectl.formats import MANAGED, frameworks

GROUPS = {
    "Look at the caches": ("status", "ls", "show", "diff"),
    "Run jobs": ("env", "run", "warmup", "report", "stats"),
    "Share": ("export", "import", "seed", "push", "pull"),
    "Go back": ("snapshot", "log", "restore", "undo"),
    "Clean up and repair": ("prune", "invalidate", "verify", "lock"),
}
COMMANDS = [name for names in GROUPS.values() for name in names]
# Any other command is the function of its name, in the module of its name.
_PLACES = {"import": "import_:import_", "seed": "import_:seed", "pull": "import_:pull"}
_HELP = f"""Git for GPU kernel caches: {", ".join(MANAGED[family].title for family in frameworks())}.

\b
Examples:
  cachectl run -- python train.py
  cachectl ls
  cachectl export -o kernel-cache.parquet
  cachectl seed kernel-cache.parquet
"""


def _skip_needless_conversion(parameter: Any) -> None:
    """Pass text, lists of it, and the `None` of an absent option, to the command as they are.

    Recent releases of Typer convert even these with pydantic, whose import is a third of a command's start-up
    time. Releases without `type_descriptor` do not use pydantic.
    """
    descriptor = getattr(parameter, "type_descriptor", None)
    if descriptor is None:
        return
    convert, annotation = parameter.process_value, getattr(descriptor, "annotation", None)

    def process_value(ctx: Any, value: Any) -> Any:
        is_absent = value is None and not parameter.required
        if annotation == list[str] and value and isinstance(value, list | tuple):
            value = list(value)
        elif not (is_absent or (annotation is str and isinstance(value, str))):
            return convert(ctx, value)
        return parameter.callback(ctx, parameter, value) if parameter.callback else value

    parameter.process_value = process_value


class _QuickParsing:
    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        for parameter in self.get_params(ctx):
            _skip_needless_conversion(parameter)
        return super().parse_args(ctx, args)  # type: ignore[misc]


class _Command(_QuickParsing, typer.core.TyperCommand):
    pass


class _Grouped(_QuickParsing, typer.core.TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        column = max(map(len, COMMANDS))
        for title, names in GROUPS.items():
            rows = [(name.ljust(column), self.commands[name].get_short_help_str(limit=200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"cachectl {__version__}")
        raise typer.Exit


def _cachectl(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    """Typer needs this function for the options that come before a command."""


def build(wanted: str | None = None) -> Any:
    """Build the application. If `wanted` names a command, only that one is imported, to start faster."""
    app = typer.Typer(
        cls=_Grouped, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback(help=_HELP)(_cachectl)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, _, attribute = _PLACES.get(name, f"{name}:{name}").partition(":")
        function = getattr(import_module(f"cachectl.cli.commands.{module}"), attribute)
        settings = getattr(function, "context_settings", None)
        cls = getattr(function, "command_class", _Command)
        app.command(name, cls=cls, context_settings=settings)(as_command(function))
    return typer.main.get_command(app)
