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
    """Import pyarrow with NumPy hidden: FlagGems pins NumPy 1, and new pyarrow needs NumPy 2 or none.

    pyarrow looks in `sys.modules`, which all threads share. During the import it therefore has two keys for
    NumPy: one that only this thread matches, with the value None, and one that all other threads match. The
    other threads can find NumPy at every step.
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
    """A string that equals its text only on the thread that created it, or only on all other threads."""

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
