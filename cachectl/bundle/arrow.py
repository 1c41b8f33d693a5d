"""pyarrow, loaded on first use."""

from __future__ import annotations

import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

from cachectl.errors import CachectlError

_loading = threading.Lock()


@cache
def load(module: str = "") -> Any:
    """`pyarrow`, or one of its modules such as `parquet`."""
    name = f"pyarrow.{module}" if module else "pyarrow"
    try:
        with _loading:
            try:
                return import_module(name)
            except ImportError:
                return _import_without_numpy(name)
    except ImportError as error:
        raise CachectlError(
            f"cannot load pyarrow ({error}); install one that suits this environment"
        ) from None


def _import_without_numpy(name: str) -> Any:
    """FlagGems pins NumPy 1, which new pyarrow refuses to start beside. It runs well without any.

    pyarrow looks in `sys.modules`, which all threads share. So for a moment that has two keys for NumPy: one
    that only this thread finds, and one for all the others. At no step do the others find nothing.
    """
    modules: dict[str, Any] = sys.modules
    numpy, here, elsewhere = modules.get("numpy"), _ThreadKey("numpy", True), _ThreadKey("numpy", False)
    if numpy is None:
        return import_module(name)
    modules[elsewhere] = numpy
    del modules["numpy"]
    modules[here] = None
    try:
        return import_module(name)
    finally:
        del modules[here]
        modules["numpy"] = numpy
        del modules[elsewhere]


class _ThreadKey(str):
    """Equals its text only on the thread that made it, or only on the others."""

    _thread: int
    _on_own_thread: bool

    def __new__(cls, text: str, on_own_thread: bool) -> _ThreadKey:
        key = super().__new__(cls, text)
        key._thread, key._on_own_thread = threading.get_ident(), on_own_thread
        return key

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _ThreadKey):
            return other is self
        return (threading.get_ident() == self._thread) == self._on_own_thread and str(self) == other

    __hash__ = str.__hash__
