"""During a warm-up, a suite's benchmark class times only its own operators, not the baselines beside them."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import pytest

from cachectl.hooks.session import session
from cachectl.warmup.progress import BASELINES, SKIPPED_BASELINE

TILEOPS_CLASSES = ["benchmarks.benchmark_base.BenchmarkBase", "tileops.ops.op_base.Op"]


def skip_baselines(config: pytest.Config, patches: pytest.MonkeyPatch) -> None:
    names = [config.getini(name) for name in ("cachectl_benchmark_class", "cachectl_op_class")]
    if (
        os.environ.get(BASELINES)
        or not all(names)
        or (names == TILEOPS_CLASSES and not _importable("tileops"))
    ):
        return
    try:
        benchmark_class, op_class = map(pkgutil.resolve_name, names)
        methods = {name: skip for name, skip in _METHODS.items() if hasattr(benchmark_class, name)}
        if not methods:
            raise AttributeError(f"it has neither {' nor '.join(_METHODS)}")
    except Exception as error:
        message = f"cachectl: baselines are profiled, since {' or '.join(names)} is unusable: {error}"
        warnings.warn(pytest.PytestWarning(message), stacklevel=1)
        return
    for name, skip in methods.items():
        method = inspect.getattr_static(benchmark_class, name)
        patches.setattr(benchmark_class, name, _wrapped(method, functools.partial(skip, op_class)))


def _importable(module: str) -> bool:
    return module in sys.modules or find_spec(module) is not None


def _wrapped(method: Any, skip: Callable[[Any, Callable[[Any], Any]], Any]) -> Any:
    """`skip` gets the method's first argument, and a function that calls the method with another."""
    function = getattr(method, "__func__", method)
    at = 0 if isinstance(method, staticmethod) else 1

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if len(args) > at:
            return skip(args[at], lambda first: function(*args[:at], first, *args[at + 1 :], **kwargs))
        if name := next((name for name in ("functor", "functors") if name in kwargs), None):
            return skip(kwargs[name], lambda first: function(*args, **kwargs | {name: first}))
        return function(*args, **kwargs)

    return wrapper if function is method else type(method)(wrapper)


def _profile(op_class: type, functor: Any, call: Callable[[Any], Any]) -> Any:
    if isinstance(functor, op_class):
        return call(functor)
    session.log(SKIPPED_BASELINE)
    return {"latency_ms": 0.0}


def _compare(op_class: type, functors: Any, call: Callable[[Any], Any]) -> Any:
    """`functors` maps each tag to a callable, or to a callable and its arguments."""
    if not isinstance(functors, Mapping):
        return call(functors)
    own = {tag: functor for tag, functor in functors.items() if _is_own(op_class, tag, functor)}
    timed = own or functors  # with no operator in sight, any of them may hide one
    for _ in range(len(functors) - len(timed)):
        session.log(SKIPPED_BASELINE)
    results = call(timed)
    if not isinstance(results, dict):
        return results
    return {tag: {"latency_ms": 0.0} for tag in functors} | results


def _is_own(op_class: type, tag: object, functor: Any) -> bool:
    """An operator inside a lambda is known only by its tag, which starts with the name of its package."""
    function = functor[0] if isinstance(functor, tuple) and functor else functor
    is_operator = isinstance(getattr(function, "__self__", function), op_class)
    return is_operator or str(tag).startswith(op_class.__module__.partition(".")[0])


_METHODS = {"profile": _profile, "compare": _compare}
