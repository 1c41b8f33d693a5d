"""Imports point one way, as `docs/architecture.md` draws it."""

import ast

import pytest

from tests.support import REPOSITORY

# Top first. A module may import from its own layer and from those below. All other modules are the model.
LAYERS = [
    ("cli", "__main__"),
    ("hooks", "warmup"),
    ("api", "__init__"),
    ("seeding",),
    ("sources",),
    ("store",),
    ("formats",),
]
ONLY_IN = {
    "typer": "cli",
    "rich": "cli",
    "torch": "hooks",
    "tilelang": "hooks",
    "triton": "hooks",
    "flag_gems": "hooks",
}
NEVER_AT_START_UP = {"pyarrow", "filelock"}
MODULES = sorted((REPOSITORY / "cachectl").rglob("*.py"))


def depth(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this check"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_imports_point_down(path):
    part, module = path.relative_to(REPOSITORY).with_suffix("").parts[1], ast.parse(path.read_text())
    for name in imports(ast.walk(module)):
        assert ONLY_IN.get(name[0], part) == part, name
        assert name[0] != "cachectl" or depth(name[1]) >= depth(part), name
    assert not NEVER_AT_START_UP & {name[0] for name in imports(module.body)}
