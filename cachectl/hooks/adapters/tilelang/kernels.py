"""tilelang's compiles, of kernels and of their device binaries."""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cachectl.builds import installed_build
from cachectl.formats.tilelang import BINARY, KERNEL
from cachectl.hooks import compiling, gpu, shelf, tracking
from cachectl.hooks.adapters.tilelang import module, places, unless_read_only
from cachectl.hooks.patching import Hook
from cachectl.hooks.session import session
from cachectl.hooks.work import Gpu, Work, call_text, context, short_hash, within

_SCALARS = (int, float, str, bool, type(None))


def current_gpu(initialise: bool = False) -> Gpu | None:
    """A program that only compiles may go on to fork, which an initialised CUDA would not survive."""
    cuda = sys.modules["torch"].cuda
    return gpu.describe(cuda) if cuda.is_initialized() or (initialise and cuda.is_available()) else None


def compiler(target: Any) -> dict[str, Any]:
    attributes = getattr(target, "attrs", {})
    arch = next((str(attributes[name]) for name in ("arch", "mcpu") if name in attributes), None)
    return {
        "target": arch and (arch.removesuffix("a") if arch.startswith("sm_") else arch),
        "producer": f"tilelang {module().__version__}",
        "build": installed_build("tilelang"),
    }


class Call(NamedTuple):
    """The Python call that a kernel comes from. On disk most are just `main`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """A function that a factory made takes its shapes from its closure."""
        function = getattr(function, "orig_func", function)
        enclosed = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                if isinstance(cell.cell_contents, _SCALARS):
                    enclosed[name] = cell.cell_contents
        return cls(function, args, enclosed | kwargs)

    def named(self) -> dict[str, Any]:
        """The same for `f(4096)` and `f(n=4096)`."""
        parameters = inspect.signature(self.function).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(self.args)} | self.kwargs

    def source(self) -> str | None:
        with suppress(OSError, TypeError):
            return short_hash(inspect.getsource(self.function))
        return None


def python_call(original: Hook, decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    with within(call=Call.of(decorated.func, args, kwargs) if callable(decorated.func) else None):
        return original(decorated, *args, **kwargs)


def _kernel_work(func: Any, target: Any = None) -> Work:
    attributes = getattr(func, "attrs", None) or {}
    name = str(attributes["global_symbol"]) if "global_symbol" in attributes else None
    work, call = Work(KERNEL, name, gpu=current_gpu), context.call
    if isinstance(call, Call):
        work.function, work.arguments = call.function.__name__, call_text(call.args, call.kwargs)
    source = call.source if isinstance(call, Call) else lambda: None
    work.traits = lambda: compiler(target) | {"source": source()}
    return work


def _target(kwargs: dict[str, Any]) -> Any:
    return getattr(kwargs.get("backend_context"), "target", None) or kwargs.get("target")


def cached(original: Hook, cache: Any, func: Any = None, *args: Any, **kwargs: Any) -> Any:
    return compiling.obtain(
        _kernel_work(func, _target(kwargs)), partial(original, cache, func, *args, **kwargs)
    )


def generate_key(original: Hook, cache: Any, *args: Any, **kwargs: Any) -> Any:
    if (request := _request()) and kwargs.get("toolchain") and request.building:
        traits, toolchain = request.work.traits, short_hash(kwargs["toolchain"])
        request.work.traits = lambda: traits() | {"toolchain": toolchain}
    return original(cache, *args, **kwargs)


def _request() -> Any:
    return context.request if context.request and context.request.work.kind == KERNEL else None


def load_kernel(original: Hook, cache: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    load, found_at = partial(original, cache, key, *args, **kwargs), places("kernels", key)
    if request := _request():
        return request.consult(found_at, load)
    # A lookup that is not followed by a compile here, as in `par_compile(executor="process")`.
    request = compiling.Request(Work(KERNEL, None))
    try:
        kernel = request.consult(found_at, load)
    except compiling.Absent:
        return None
    request.report_hit()
    return kernel


def compile_to_disk(original: Hook, cache: Any, func: Any, **kwargs: Any) -> Any:
    place = places("kernels", kwargs["key"])[0]
    path = os.path.join(place.cache.path, place.key)

    def call() -> Any:
        _request().consult([place], lambda: os.path.exists(path) or None)
        return original(cache, func, **kwargs)

    return compiling.obtain(_kernel_work(func, _target(kwargs)), call)


def compile_kernel(original: Hook, kernel: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    if request := _request():
        request.before_compile("tilelang's disk cache is off")
        return original(kernel, func, *args, **kwargs)
    work = _kernel_work(func)
    work.not_cacheable = "it is built without asking the cache"
    return compiling.obtain(work, partial(original, kernel, func, *args, **kwargs))


def save_kernel(original: Hook, cache: Any, key: str, *args: Any, **kwargs: Any) -> None:
    """tilelang would log a traceback for every kernel that it cannot save."""
    with session.bookkeeping():
        # From 0.1.16 there is the same without the logging.
        getattr(cache, "_publish_kernel_to_disk", partial(original, cache))(key, *args, **kwargs)


def _binary_work(key: str, file_format: str) -> Work:
    kernel = _request().work if _request() else Work(KERNEL, None)
    if not hasattr(module("cache.cuda_binary_cache").CUDABinaryCache, "cache_format"):  # before 0.1.15
        key = f"{key}.{file_format}"
    return dataclasses.replace(kernel, kind=BINARY, places=places("cuda-binaries", key), not_cacheable=None)


def load_binary(original: Hook, cls: Any, key: str, file_format: str) -> Any:
    work = _binary_work(key, file_format)
    shelf.inspect(work)
    if work.damage:
        shelf.set_aside_damaged(work)
        return None
    binary = original(cls, key, file_format)
    if binary is not None:
        tracking.accompany(work, work.places[0], None)
    return binary


def save_binary(original: Hook, cls: Any, key: str, file_format: str, *args: Any, **kwargs: Any) -> None:
    unless_read_only(original, cls, key, file_format, *args, **kwargs)
    with session.bookkeeping():
        tracking.made(_binary_work(key, file_format))
