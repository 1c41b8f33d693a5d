"""The Typer application: which commands there are, and in what order `--help` lists them."""

from __future__ import annotations

from importlib import import_module
from typing import Annotated, Any

import typer

from cachectl import __version__
from cachectl.cli.options import as_command

# Each is a function in the module of the same name.
COMMANDS = (
    *("status", "ls", "show", "env", "export", "import_", "seed", "invalidate"),
    *("snapshot", "log", "restore", "undo", "diff", "prune", "verify", "lock"),
    *("run", "report", "stats", "warmup", "push", "pull"),
)


def _skip_needless_conversion(parameter: Any) -> None:
    """Pass text, and the `None` of an absent option, to the command as they are.

    Recent releases of Typer convert even these with pydantic, whose import is a third of a command's start-up
    time. Releases without `type_descriptor` do not use pydantic.
    """
    descriptor = getattr(parameter, "type_descriptor", None)
    if descriptor is None or parameter.required:
        return
    convert, takes_text = parameter.process_value, getattr(descriptor, "annotation", None) is str

    def process_value(ctx: Any, value: Any) -> Any:
        if value is None or (takes_text and isinstance(value, str)):
            return parameter.callback(ctx, parameter, value) if parameter.callback else value
        return convert(ctx, value)

    parameter.process_value = process_value


class _QuickParsing:
    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        for parameter in self.get_params(ctx):
            _skip_needless_conversion(parameter)
        return super().parse_args(ctx, args)  # type: ignore[misc]


class _Command(_QuickParsing, typer.core.TyperCommand):
    pass


class _InOrder(_QuickParsing, typer.core.TyperGroup):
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
    """Git for GPU kernel caches: tilelang, Triton, FlagGems and torch.compile.

    \b
    Examples:
      cachectl ls
      cachectl export --to parquet
      cachectl seed kernel-cache.parquet
    """


def build(wanted: str | None = None) -> Any:
    """Build the application. If `wanted` names a command, only that one is imported, to start faster."""
    named = {module.rstrip("_"): module for module in COMMANDS}
    app = typer.Typer(
        cls=_InOrder, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_cachectl)
    for name, module in ({wanted: named[wanted]} if wanted in named else named).items():
        function = getattr(import_module(f"cachectl.cli.commands.{module}"), module)
        settings = getattr(function, "context_settings", None)
        cls = getattr(function, "command_class", _Command)
        app.command(name, cls=cls, context_settings=settings)(as_command(function))
    return typer.main.get_command(app)
