"""Lists what programs can depend on, one item a line: `python tests/interface.py ROOT`.

`fixtures/interface-0.1.txt` is its output for the first release, with a copy of the `gpu` fixture as ROOT.
So it uses only what that release has, and nothing else of the tests.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import sys
from pathlib import Path

import cachectl
from cachectl.cli import main
from cachectl.cli.app import build

FUNCTIONS = [
    "cachectl.hooks:install",
    "cachectl.hooks:installed_modes",
    "cachectl.hooks:compile",
    "cachectl.hooks:jit",
    "cachectl.hooks.launch:run_hooked",
    "cachectl.warmup.runner:warm_up",
]
PLUGINS = ["cachectl.hooks.pytest_plugin", "cachectl.hooks.benchmark_plugin"]
# They run in this order. Options go after the first word, and ID stands for a tuning's id.
JSON_COMMANDS = [
    *("status --duplicates", "ls", "show ID", "env", "verify", "verify --repair", "export -o all.parquet"),
    *("snapshot before", "invalidate scale_rows --yes", "diff before", "undo", "restore before", "log"),
    *(
        "import all.parquet",
        "seed all.parquet --all",
        "push remote",
        "pull remote",
        "prune --max-size 1MB --yes",
    ),
    *("lock --status", "run -- PYTHON -c pass", "report", "warmup --no-validate -- PYTHON -c pass"),
]
_KEYED_BY_DATA = ("config", "reasons", "kinds")


def options():
    for name, command in build().commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                if flag.startswith("-"):
                    yield f"option {name} {flag}{'' if parameter.is_flag else ' VALUE'}"


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else position
        yield f"parameter {name} {place} {parameter.name}"  # a required parameter may gain a default
        if isinstance(parameter.default, str | int | float | tuple | None):
            yield f"parameter {name} {place} {parameter.name}={parameter.default!r}"


def members(name, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in {*vars(cls), *fields}:
        if not member.startswith("_"):
            yield f"member {name}.{member}"
    if not issubclass(cls, Exception):
        yield from parameters(name, cls)
    for member, function in vars(cls).items():
        if inspect.isfunction(function) and not member.startswith("_"):
            yield from parameters(f"{name}.{member}", function)


def python_names():
    for name in cachectl.__all__:
        value = getattr(cachectl, name)
        yield f"class {name}" + (f" exits {value.exit_code}" if issubclass(value, Exception) else "")
        yield from members(name, value)
    for name in FUNCTIONS:
        yield f"function {name}"
        yield from parameters(name, pkgutil.resolve_name(name))
    for plugin in PLUGINS:
        names = [
            name for name, value in vars(pkgutil.resolve_name(plugin)).items() if not inspect.ismodule(value)
        ]
        yield from (f"plugin {plugin} {name}" for name in names if name.startswith(("pytest_", "benchmark_")))


def variables():
    for path in Path(cachectl.__file__).parent.rglob("*.py"):
        for name in re.findall(
            r'"((?:CACHECTL|TILEOPS|FLAGGEMS|TRITON|TILELANG)_[A-Z_]+)"', path.read_text()
        ):
            yield f"variable {name}"


def fields_in(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from fields_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"{path}.{name}"
            if name not in _KEYED_BY_DATA:
                yield from fields_in(item, f"{path}.{name}")


def json_fields(root):
    """Changes the root, and writes into the working directory."""
    tuning = cachectl.Store(root).ls(cachectl.Selector(kind="triton-autotune"))[0]
    for line in JSON_COMMANDS:
        name, *rest = ({"ID": tuning.id, "PYTHON": sys.executable}.get(word, word) for word in line.split())
        out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(io.StringIO()):
            main([name, "--root", str(root), "--json", *rest])
        yield from (f"json {name} {field}" for field in fields_in(json.loads(out.buffer.getvalue())))


def interface(root):
    return {*options(), *python_names(), *variables(), *json_fields(root)}


if __name__ == "__main__":
    print("\n".join(sorted(interface(sys.argv[1]))))
