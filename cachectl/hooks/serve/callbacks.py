"""A digest of a tuner's callbacks, for the key of a tuning that its framework will not store.

It covers their code, and the numbers and tensors' shapes that they read. It only decides when to tune again: the
winner's program is proved as any other, so what escapes it can cost speed, but changes no code.
"""

from __future__ import annotations

import dis
import enum
import inspect
from collections.abc import Iterable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cachectl.hooks.explain.definitions import closure_of, is_library
from cachectl.hooks.explain.texts import short_hash, stable_repr

_MOST_VALUES = 2000
_ASSIGNMENTS = {"STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"}
_CHANGING_METHODS = {"append", "extend", "insert", "add", "pop", "update", "setdefault"}


def digest_of_callbacks(callbacks: Iterable[Any]) -> str:
    reader, callbacks = _Reader(), list(callbacks)
    while True:  # the code that one pass finds may name more attributes, or assign to some
        known = len(reader.codes)
        reader.seen = {}
        found = [reader.described(callback) for callback in callbacks]
        if len(reader.codes) == known:
            return short_hash(found)


class _Reader:
    """What the callbacks themselves change, such as a count of calls, differs after a sweep, and is left out."""

    def __init__(self) -> None:
        self.codes: dict[CodeType, object] = {}
        self.seen: dict[int, tuple[int, Any]] = {}  # by id, with its number
        self._names, self._assigned, self._changes_containers = {"__call__", "forward"}, set[str](), False

    def described(self, value: Any) -> object:
        if _is_tensor(value):  # its contents may be private
            return repr((tuple(value.shape), value.dtype))
        if value is None or isinstance(value, int | float | enum.Enum) or type(value).__name__ == "dtype":
            return stable_repr(value)
        if isinstance(value, str):  # it may be a secret, or a path
            return None
        if id(value) in self.seen or len(self.seen) > _MOST_VALUES:
            return "again", self.seen.get(id(value), [None])[0]
        self.seen[id(value)] = len(self.seen), value
        if isinstance(value, FunctionType):
            return self._function(inspect.unwrap(value))
        if isinstance(value, MethodType):
            return self.described(value.__func__), self.described(value.__self__)
        if isinstance(value, partial):
            return self.described(value.func), self.described(value.args), self._named(value.keywords)
        if isinstance(value, tuple | list | dict):
            items = list(value.values() if isinstance(value, dict) else value)
            is_given = isinstance(value, tuple) or (isinstance(value, list) and any(map(_is_tensor, items)))
            return list(map(self.described, items)) if is_given or not self._changes_containers else None
        return self._object(value)

    def _function(self, function: Any) -> object:
        if not isinstance(function, FunctionType):
            return self.described(function)
        code = self._code(function.__code__)
        names = () if is_library(function.__module__) else _names_in(function.__code__)
        read = {name: function.__globals__[name] for name in names if name in function.__globals__}
        read |= closure_of(function) | (function.__kwdefaults__ or {})
        return code, self._named(read), list(map(self.described, function.__defaults__ or ()))

    def _object(self, value: Any) -> object:
        module = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        if is_library(value.__module__ if isinstance(value, type) else module):
            return value.__qualname__ if inspect.isbuiltin(value) or isinstance(value, type) else None
        found = {name: inspect.getattr_static(value, name, None) for name in sorted(self._names)}
        found = {name: each.fget if isinstance(each, property) else each for name, each in found.items()}
        return self._named({name: each for name, each in found.items() if each is not None})

    def _named(self, values: dict[str, Any]) -> object:
        return [(name, self.described(values[name])) for name in sorted(values.keys() - self._assigned)]

    def _code(self, code: Any) -> object:
        """Without its lines, so a comment changes nothing."""
        if not isinstance(code, CodeType):
            return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
        if code not in self.codes:
            self.codes[code] = code.co_code, code.co_names, list(map(self._code, code.co_consts))
            self._names.update(code.co_names)
            self._changes_containers |= not _CHANGING_METHODS.isdisjoint(code.co_names)
            for step in dis.get_instructions(code):
                self._changes_containers |= step.opname == "STORE_SUBSCR"
                self._assigned |= {step.argval} if step.opname in _ASSIGNMENTS else set()
        return self.codes[code]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "shape") and hasattr(type(value), "dtype")
