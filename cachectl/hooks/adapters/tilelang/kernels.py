"""tilelang's compiles, of kernels and of their device binaries."""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cachectl.formats.installed import installed_build
from cachectl.formats.tilelang.framework import BINARY, KERNEL
from cachectl.hooks import compiling, gpu, shelf, tracking
from cachectl.hooks.adapters.tilelang import is_stored, module, places, unless_read_only
from cachectl.hooks.adapters.tilelang.programs import ATTRIBUTE, Program, Traced
from cachectl.hooks.definitions import SCALARS, closure_of, closure_text, kernel_name, parts_of
from cachectl.hooks.patching import Hook
from cachectl.hooks.session import session
from cachectl.hooks.work import Work, call_text, context, short_hash, stable_repr, within
from cachectl.machine.gpus import Gpu

_WITHHELD = "_cachectl_candidates"
_candidate = (
    threading.local()
)  # `owner`: the decorated function of the candidate that this thread has compiled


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
        enclosed = {name: value for name, value in closure_of(function).items() if isinstance(value, SCALARS)}
        return cls(function, args, enclosed | kwargs)

    def named(self) -> dict[str, Any]:
        """The same for `f(4096)` and `f(n=4096)`."""
        parameters = inspect.signature(self.function).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(self.args)} | self.kwargs

    def work(self, kind: str, name: str | None) -> Work:
        named = sorted((parameter, stable_repr(value)) for parameter, value in self.named().items())
        arguments, call = call_text(self.args, self.kwargs), f"{named} {closure_text(self.function)}"
        return Work(kind, name, kernel_name(self.function), arguments, call)

    def traits(self) -> dict[str, Any]:
        with suppress(OSError, TypeError):
            return {"source": short_hash(inspect.getsource(self.function))} | parts_of(self.function)
        return {}


def python_call(original: Hook, decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = Call.of(decorated.func, args, kwargs) if callable(decorated.func) else None
    is_candidate = context.sweep and call and context.sweep.kernel == kernel_name(call.function)
    withheld = vars(decorated).get(_WITHHELD)
    kernel = withheld and withheld.get(decorated.func.parse_args(*args, **kwargs)[0])
    if kernel and _is_traced(call):
        raise Traced(getattr(kernel, ATTRIBUTE))
    if not kernel:
        with within(call=call):
            kernel = original(decorated, *args, **kwargs)
    elif not is_candidate:
        tracking.needed(kernel)
    if is_candidate:
        _candidate.owner = decorated
    return kernel


def _is_traced(call: Any) -> bool:
    """A function may build other kernels while it is traced, and those must be compiled as usual."""
    return isinstance(call, Call) and call.function is context.traced


def withhold_candidate(kernel: Any) -> None:
    """Take a candidate out of its function's memory, which would serve it again without any hook seeing that.

    Libraries often tune, and then ask for the kernel with the winning config. A warm process loads that one.
    """
    if decorated := vars(_candidate).pop("owner", None):
        for key, known in list(decorated._kernel_cache.items()):
            if known is kernel and hasattr(kernel, ATTRIBUTE):
                vars(decorated).setdefault(_WITHHELD, {})[key] = decorated._kernel_cache.pop(key, kernel)


def _kernel_work(func: Any, kwargs: dict[str, Any], program: Program | None = None) -> Work:
    attributes = getattr(func, "attrs", None) or {}
    name = str(attributes["global_symbol"]) if "global_symbol" in attributes else None
    call, program = context.call, program or Program(func)
    if isinstance(call, Call):
        work = call.work(KERNEL, name)
    elif inspect.isfunction(getattr(func, "orig_func", None)):  # given to `tilelang.compile` as it is
        call = Call.of(func, (), {})
        work = call.work(KERNEL, name)
        work.call = f"{work.call} {[(buffer.dtype, buffer.shape) for buffer in func.buffer_map.values()]}"
    else:
        call, work = None, Work(KERNEL, name)
    work.gpu, work.compiler_traits = current_gpu, partial(compiler, _target(kwargs))
    work.source_traits = lambda: call.traits() | program.traits() if call else {}
    return work


def _target(kwargs: dict[str, Any]) -> Any:
    return getattr(kwargs.get("backend_context"), "target", None) or kwargs.get("target")


def cached(original: Hook, cache: Any, func: Any = None, *args: Any, **kwargs: Any) -> Any:
    program = Program(func, {"out_idx": args[0] if args else None} | kwargs)
    if _is_traced(context.call):
        raise Traced(program)
    kernel = compiling.obtain(
        _kernel_work(func, kwargs, program), partial(original, cache, func, *args, **kwargs)
    )
    setattr(kernel, ATTRIBUTE, program)
    return kernel


def generate_key(original: Hook, cache: Any, *args: Any, **kwargs: Any) -> Any:
    """Where the cache lacks tilelang's key, but holds the program under another, that one is returned."""
    key, request = original(cache, *args, **kwargs), _request()
    if not request:
        return key
    if kwargs.get("toolchain") and request.building:
        traits, toolchain = request.work.compiler_traits, kwargs["toolchain"]
        request.work.compiler_traits = lambda: (
            traits() | {"toolchain": short_hash(toolchain), "variables": toolchain}
        )
    if request.work.places:  # keep to the key that was locked, though another thread may rewrite `out_idx`
        return os.path.basename(request.work.places[0].key)

    def is_known(key: str) -> bool:
        return key in cache._memory_cache or is_stored("kernels", key)

    if is_known(key) or "func" not in kwargs:
        return key
    program = Program(kwargs["func"])
    spellings = program.other_spellings(kwargs.get("out_idx"))
    others = (original(cache, *args, **kwargs | {"func": program, "out_idx": each}) for each in spellings)
    return next(filter(is_known, others), key)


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

    return compiling.obtain(_kernel_work(func, kwargs), call)


def compile_kernel(original: Hook, kernel: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    if request := _request():
        request.before_compile("tilelang's disk cache is off")
        return original(kernel, func, *args, **kwargs)
    work = _kernel_work(func, {})
    work.not_cacheable = "it is built without asking the cache"
    return compiling.obtain(work, partial(original, kernel, func, *args, **kwargs))


def save_kernel(original: Hook, cache: Any, key: str, *args: Any, **kwargs: Any) -> None:
    """tilelang would log a traceback for every kernel that it cannot save."""
    with session.bookkeeping():
        # From 0.1.16 there is the same without the logging.
        getattr(cache, "_publish_kernel_to_disk", partial(original, cache))(key, *args, **kwargs)


def _binary_work(cls: Any, key: str, file_format: str) -> Work:
    kernel = _request().work if _request() else Work(KERNEL, None)
    if not hasattr(cls, "cache_format"):  # before 0.1.15
        key = f"{key}.{file_format}"
    directory = getattr(cls, "cache_root_dir", "cuda-binaries")
    return dataclasses.replace(kernel, kind=BINARY, places=places(directory, key), not_cacheable=None)


def load_binary(original: Hook, cls: Any, key: str, file_format: str) -> Any:
    work = _binary_work(cls, key, file_format)
    shelf.inspect(work)
    if work.damage:
        shelf.set_aside_unusable(work)
        return None
    binary = original(cls, key, file_format)
    if binary is not None:
        tracking.accompany(work, work.places[0], None)
    return binary


def save_binary(original: Hook, cls: Any, key: str, file_format: str, *args: Any, **kwargs: Any) -> None:
    unless_read_only(original, cls, key, file_format, *args, **kwargs)
    with session.bookkeeping():
        tracking.made(_binary_work(cls, key, file_format))
