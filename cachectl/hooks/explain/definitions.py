"""Reading a kernel's Python function: its name and location, and the helpers and constants that it names.

The latter only explain a miss. They are never complete, so no hit depends on them.
"""

from __future__ import annotations

import dis
import enum
import hashlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cachectl.hooks.explain.texts import short_hash, stable_repr
from cachectl.hooks.frameworks import COMPILER_PACKAGES
from cachectl.model.names import KernelName

VALUES = "values"  # the fact with the constants' digests, which never travels
KEYED_BY = ""  # its item that tells whether two of them can be compared
SCALARS = (int, float, str, bool, type(None))
_LIBRARIES = {*COMPILER_PACKAGES, *sys.stdlib_module_names}
_CONSTANT_TYPES = ("constexpr", "dtype")
_WRAPPED = ("orig_func", "fn", "func", "__wrapped__")  # where decorators keep the function
_MAX_FUNCTIONS = 100
_MAX_ITEMS = 64
_ABSENT = object()


def kernel_name(function: Any) -> KernelName:
    code, qualname = function.__code__, function.__qualname__
    twin = _earlier_definitions(code.co_filename, code.co_firstlineno, qualname)
    source = f"{code.co_filename}:{code.co_firstlineno}"
    return KernelName(function.__name__, function.__module__, qualname, source, twin)


@lru_cache(maxsize=1024)
def _earlier_definitions(file: str, line: int, qualname: str) -> int:
    """How many functions of this name precede it in its factory. Unlike the line, that survives most edits."""
    if "<locals>" not in qualname:
        return 0
    outermost, own = (re.escape(qualname.split(".")[end]) for end in (0, -1))
    count = 0
    for text in reversed(linecache.getlines(file)[: line - 1]):
        if re.match(rf"\s*(def|class) {outermost}\b", text):
            break
        count += bool(re.match(rf"\s*def {own}\b", text))
    return count


def closure_of(function: Any) -> dict[str, Any]:
    """What a factory has given this function."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    return values


def closure_text(function: Any) -> str:
    """The constants and functions in its closure, which tell the products of one factory apart."""
    named = {}
    for name, value in closure_of(function).items():
        if _is_constant(value):
            named[name] = stable_repr(value)
        elif (inner := function_in(value)) and not is_library(inner.__module__):
            named[name] = inner.__qualname__
    return ", ".join(f"{name}={text}" for name, text in named.items())


def parts_of(function: Any) -> dict[str, dict[str, str]]:
    """By name, a hash of each function that it reaches, and a keyed digest of each constant. Nothing is called."""
    functions: dict[str, str] = {}
    values = {KEYED_BY: _keyed_digest("")}
    own = f"{_full_name(function)}." if "<locals>" in function.__qualname__ else None
    for each, references in _reached(function):
        functions.setdefault(_full_name(each), _text_hash(each.__code__))
        for name, value in references:
            is_argument = own and name.startswith(own)  # its closure is among its arguments
            if _is_constant(value) and not is_argument:
                values.setdefault(name, _keyed_digest(f"{name}={stable_repr(value)}"))
    return {"functions": functions, VALUES: values}


def literals_of(function: Any) -> set[str]:
    """The strings that are written out in its code, or in that of a function that it reaches."""
    constants = [each.__code__ for each, _ in _reached(function)]
    for constant in constants:  # which grows
        constants += constant.co_consts if isinstance(constant, CodeType) else ()
        constants += constant if isinstance(constant, tuple | frozenset) else ()
    return {constant for constant in constants if isinstance(constant, str)}


def _reached(function: Any) -> Iterator[tuple[Any, list[tuple[str, Any]]]]:
    """The function and its helpers, each with the names and values that it reads."""
    reached = [function]
    for each in reached:  # which grows
        yield each, (references := list(_references(each)))
        for _, value in references:
            if not _is_constant(value) and (inner := function_in(value)) and not is_library(inner.__module__):
                reached += [inner] if inner not in reached and len(reached) < _MAX_FUNCTIONS else []


def _keyed_digest(text: str) -> str:
    return hashlib.blake2b(ascii(text).encode(), digest_size=4, key=_key()).hexdigest()


@cache
def _key() -> bytes:
    """It is stored nowhere, so whoever gets a copy of the cache cannot try values against the digests."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read()
    return os.urandom(32)


def _full_name(function: Any) -> str:
    name = kernel_name(function)
    return f"{name.identity[0]}.{name.nested}"


@lru_cache(maxsize=1024)
def _text_hash(code: CodeType) -> str:
    with suppress(OSError, TypeError, SyntaxError, IndexError):
        return short_hash(inspect.getsource(code))[:8]
    return ""


def _references(function: Any) -> Iterator[tuple[str, Any]]:
    """The globals and closure variables that its code reads, each followed through its attributes."""
    enclosed, module = closure_of(function), kernel_name(function).identity[0]
    for is_global, first, *attributes in _read_names(function.__code__):
        scope, owner = (function.__globals__, module) if is_global else (enclosed, _full_name(function))
        name, value = f"{owner}.{first}", scope.get(first, _ABSENT)
        for attribute in attributes:
            if _is_constant(value) or value is _ABSENT:
                break
            if isinstance(value, ModuleType):
                name = value.__name__
                value = _ABSENT if is_library(name) else vars(value).get(attribute, _ABSENT)
            else:
                value = inspect.getattr_static(value, attribute, _ABSENT)
            name += f".{attribute}"
        yield name, value


@lru_cache(maxsize=1024)
def _read_names(code: CodeType) -> list[tuple[Any, ...]]:
    """`settings.SCALE` gives `(True, "settings", "SCALE")`, where the first item says that it is a global."""
    chains: list[tuple[Any, ...]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            chains.append((instruction.opname == "LOAD_GLOBAL", instruction.argval))
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    for constant in code.co_consts:
        chains += _read_names(constant) if isinstance(constant, CodeType) else []
    return list(dict.fromkeys(chains))


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_constant(value: Any, depth: int = 3) -> bool:
    kind = type(value)
    if kind in (tuple, list, dict):
        items = list(value.items() if kind is dict else value)
        return depth > 0 and len(items) <= _MAX_ITEMS and all(_is_constant(item, depth - 1) for item in items)
    return kind in SCALARS or issubclass(kind, enum.Enum) or kind.__name__ in _CONSTANT_TYPES


def function_in(value: Any) -> FunctionType | None:
    """The Python function that this is, or that its decorators wrap."""
    for _ in range(8):
        inner = (inspect.getattr_static(value, name, None) for name in _WRAPPED)
        wrapped = next((each for each in inner if callable(each) or hasattr(type(each), "run")), None)
        if wrapped is None:
            break
        value = wrapped
    return value if type(value) is FunctionType else None
