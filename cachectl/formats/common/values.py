"""Turning the values in a cache's files into an entry's fields."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from cachectl.json_text import parse_json


@lru_cache(maxsize=16)
def parse_json_once(data: bytes) -> Any:
    """For an entry's small files, which describing and checking both read. Do not change the result."""
    return parse_json(data.decode())


def as_text(value: object) -> str | None:
    """A string from a file, fit for every encoder; None for anything else."""
    if not isinstance(value, str):
        return None
    return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()


def join_values(values: Iterable[object]) -> str:
    """A tuning key as short text: `512, 512, 3 x float16`."""
    words = [value.removeprefix("torch.") if isinstance(value, str) else repr(value) for value in values]
    runs: list[tuple[str, int]] = []
    for word in words:
        repeats = runs and runs[-1][0] == word and (word[:1].isalpha() or word[:1] == "*")
        runs.append((word, runs.pop()[1] + 1 if repeats else 1))
    return as_text(", ".join(word if n == 1 else f"{n} x {word}" for word, n in runs)) or ""


def flat_config(config: dict[str, Any]) -> dict[str, Any]:
    """A Triton config as one object: its kwargs, then the launch options that are set."""
    options = {name: value for name, value in config.items() if name != "kwargs" and value is not None}
    return {sys.intern(name): value for name, value in (config.get("kwargs", {}) | options).items()}
