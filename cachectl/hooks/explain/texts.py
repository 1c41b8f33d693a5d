"""Hashes and texts of a program's values that are the same in every process."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from cachectl.model.entry import fingerprint

_SHOWN_CHARACTERS = 300


def short_hash(*parts: object) -> str:
    return fingerprint(ascii(parts).encode())


def stable_repr(value: object) -> str:
    """The same in every process, and for a tensor without its contents."""
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    if dtype is not None and isinstance(shape, tuple) and shape:
        return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    if type(value) in (tuple, list):
        items = ", ".join(map(stable_repr, value))  # type: ignore[call-overload]
        return f"({items})" if type(value) is tuple else f"[{items}]"
    try:
        return repr(value) if isinstance(value, str) else without_addresses(repr(value))
    except Exception:  # the job's own method, which it may never call itself
        return f"<{type(value).__qualname__}>"


def without_addresses(text: str) -> str:
    return re.sub(" at 0x[0-9a-f]+", "", text)


def call_text(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """It may hold secrets, until it is `screened`."""
    return ", ".join([*map(stable_repr, args), *(f"{name}={stable_repr(v)}" for name, v in kwargs.items())])


def cut(text: str) -> str:
    """A long text ends in a hash that keeps different calls apart."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}...{short_hash(text)}"
