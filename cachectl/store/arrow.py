"""pyarrow, loaded on first use."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import Any

from cachectl.errors import CachectlError


@cache
def load(module: str = "") -> Any:
    """`pyarrow`, or one of its modules such as `parquet`."""
    name = f"pyarrow.{module}" if module else "pyarrow"
    try:
        try:
            return import_module(name)
        except ImportError:
            return _import_without_numpy(name)
    except ImportError as error:
        raise CachectlError(
            f"cannot load pyarrow ({error}); install one that suits this environment"
        ) from None


def _import_without_numpy(name: str) -> Any:
    """FlagGems pins NumPy 1, which new pyarrow refuses to start beside. It runs well without any."""
    modules: dict[str, Any] = sys.modules
    numpy, modules["numpy"] = modules.get("numpy"), None
    try:
        return import_module(name)
    finally:
        if numpy is None:
            del modules["numpy"]
        else:
            modules["numpy"] = numpy
