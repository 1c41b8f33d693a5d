"""tilelang 0.1.9 and later."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cachectl.builds import installed_build
from cachectl.entry import File, Files, measured
from cachectl.hooks import compiling, gpu, shelf, tracking, tuning
from cachectl.hooks.patching import Hook, Patches, instances, theirs
from cachectl.hooks.session import UNWRITABLE, session
from cachectl.hooks.tuner import Tuning, Winner
from cachectl.hooks.work import Gpu, Place, Work, as_json, call_text, context, short_hash, stable_repr, within
from cachectl.locations import Cache, absolute

KERNEL, TUNING, BINARY = "tilelang-kernel", "tilelang-autotune", "tilelang-binary"
_SCALARS = (int, float, str, bool, type(None))


def _module(name: str = "") -> Any:
    """Attributes such as `tilelang.jit` hide the modules of the same name."""
    return sys.modules[f"tilelang.{name}".rstrip(".")]


def allow_read_only(patches: Patches) -> None:
    """Importing tilelang creates directories, even in a warm cache."""
    patches.wrap(_module("cache.kernel_cache").KernelCache, "_create_dirs", _unless_read_only)


def patch(patches: Patches) -> None:
    from cachectl.hooks.distributed import patch_tilelang

    kernels, jit = _module("cache.kernel_cache").KernelCache, _module("jit")
    patches.wrap(kernels, "cached", _cached)
    patches.wrap(kernels, "_generate_key", _generate_key)
    patches.wrap(kernels, "_load_kernel_from_disk", _load_kernel)
    patches.wrap(kernels, "_save_kernel_to_disk", _save_kernel)
    patches.wrap(jit.JITKernel, "_compile_and_create_adapter", _compile)
    patches.wrap(jit.JITImpl, "compile", _python_call)
    patches.wrap(_module("autotuner.tuner").AutoTuner, "run", _run_tuner)
    if hasattr(kernels, "compile_to_disk"):
        patches.wrap(kernels, "compile_to_disk", _compile_to_disk)
    with suppress(ImportError):  # from 0.1.12
        from tilelang.cache.cuda_binary_cache import CUDABinaryCache

        patches.wrap(CUDABinaryCache, "load", _load_binary)
        patches.wrap(CUDABinaryCache, "save", _save_binary)
    patches.on_undo(patch_tilelang())


def adopt_existing(patches: Patches) -> None:
    """Its classes are patched, and its objects need nothing."""


def forget_tunings() -> None:
    tuner = _module("autotuner.tuner")
    tuner.AutoTuner._memory_cache.clear()
    for decorated in instances(tuner.AutoTuneImpl):
        decorated._tuner_cache.clear()


def _unless_read_only(original: Hook, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except OSError as error:
        if error.errno not in UNWRITABLE:
            raise
        session.cannot_write(error)


def _current_gpu(initialise: bool = False) -> Gpu | None:
    """A program that only compiles may go on to fork, which an initialised CUDA would not survive."""
    cuda = sys.modules["torch"].cuda
    return gpu.describe(cuda) if cuda.is_initialized() or (initialise and cuda.is_available()) else None


def places(directory: str, key: str) -> list[Place]:
    env = _module().env
    roots = env.get_cache_read_dirs() if hasattr(env, "get_cache_read_dirs") else [env.TILELANG_CACHE_DIR]
    namespace = _module("cache.kernel_cache").KernelCache._get_cache_namespace()
    if directory == "cuda-binaries":
        namespace = os.path.dirname(namespace)
    caches = (Cache("tilelang", absolute(root), "tilelang", writable=i == 0) for i, root in enumerate(roots))
    return [Place(cache, f"{namespace}/{directory}/{key}") for cache in caches]


def _compiler(target: Any) -> dict[str, Any]:
    attributes = getattr(target, "attrs", {})
    arch = next((str(attributes[name]) for name in ("arch", "mcpu") if name in attributes), None)
    return {
        "target": arch and (arch.removesuffix("a") if arch.startswith("sm_") else arch),
        "producer": f"tilelang {_module().__version__}",
        "build": installed_build("tilelang"),
    }


class _Call(NamedTuple):
    """The Python call that a kernel comes from. On disk most are just `main`."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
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


def _python_call(original: Hook, decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    with within(call=_Call.of(decorated.func, args, kwargs) if callable(decorated.func) else None):
        return original(decorated, *args, **kwargs)


def _kernel_work(func: Any, target: Any = None) -> Work:
    attributes = getattr(func, "attrs", None) or {}
    name = str(attributes["global_symbol"]) if "global_symbol" in attributes else None
    work, call = Work(KERNEL, name, gpu=_current_gpu), context.call
    if isinstance(call, _Call):
        work.function, work.arguments = call.function.__name__, call_text(call.args, call.kwargs)
    source = call.source if isinstance(call, _Call) else lambda: None
    work.traits = lambda: _compiler(target) | {"source": source()}
    return work


def _target(kwargs: dict[str, Any]) -> Any:
    return getattr(kwargs.get("backend_context"), "target", None) or kwargs.get("target")


def _cached(original: Hook, cache: Any, func: Any = None, *args: Any, **kwargs: Any) -> Any:
    return compiling.obtain(
        _kernel_work(func, _target(kwargs)), partial(original, cache, func, *args, **kwargs)
    )


def _generate_key(original: Hook, cache: Any, *args: Any, **kwargs: Any) -> Any:
    if (request := _request()) and kwargs.get("toolchain") and request.building:
        traits, toolchain = request.work.traits, short_hash(kwargs["toolchain"])
        request.work.traits = lambda: traits() | {"toolchain": toolchain}
    return original(cache, *args, **kwargs)


def _request() -> Any:
    return context.request if context.request and context.request.work.kind == KERNEL else None


def _load_kernel(original: Hook, cache: Any, key: str, *args: Any, **kwargs: Any) -> Any:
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


def _compile_to_disk(original: Hook, cache: Any, func: Any, **kwargs: Any) -> Any:
    place = places("kernels", kwargs["key"])[0]
    path = os.path.join(place.cache.path, place.key)

    def call() -> Any:
        _request().consult([place], lambda: os.path.exists(path) or None)
        return original(cache, func, **kwargs)

    return compiling.obtain(_kernel_work(func, _target(kwargs)), call)


def _compile(original: Hook, kernel: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    if request := _request():
        request.before_compile("tilelang's disk cache is off")
        return original(kernel, func, *args, **kwargs)
    work = _kernel_work(func)
    work.not_cacheable = "it is built without asking the cache"
    return compiling.obtain(work, partial(original, kernel, func, *args, **kwargs))


def _save_kernel(original: Hook, cache: Any, key: str, *args: Any, **kwargs: Any) -> None:
    """tilelang would log a traceback for every kernel that it cannot save."""
    with session.bookkeeping():
        # From 0.1.16 there is the same without the logging.
        getattr(cache, "_publish_kernel_to_disk", partial(original, cache))(key, *args, **kwargs)


def _binary_work(key: str, file_format: str) -> Work:
    kernel = _request().work if _request() else Work(KERNEL, None)
    if not hasattr(_module("cache.cuda_binary_cache").CUDABinaryCache, "cache_format"):  # before 0.1.15
        key = f"{key}.{file_format}"
    return dataclasses.replace(kernel, kind=BINARY, places=places("cuda-binaries", key), not_cacheable=None)


def _load_binary(original: Hook, cls: Any, key: str, file_format: str) -> Any:
    work = _binary_work(key, file_format)
    shelf.inspect(work)
    if work.damage:
        shelf.set_aside_damaged(work)
        return None
    binary = original(cls, key, file_format)
    if binary is not None:
        tracking.accompany(work, work.places[0], None)
    return binary


def _save_binary(original: Hook, cls: Any, key: str, file_format: str, *args: Any, **kwargs: Any) -> None:
    _unless_read_only(original, cls, key, file_format, *args, **kwargs)
    with session.bookkeeping():
        tracking.made(_binary_work(key, file_format))


class _Keyed(BaseException):
    """Stops `AutoTuner.run` once it has worked out its key."""


def _run_tuner(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    job = _TilelangTuning(tuner, lambda probe: original(probe, *args, **kwargs))
    if job.is_given_a_config or job.key in tuner._memory_cache:
        result = original(tuner, *args, **kwargs)
        if job.is_given_a_config:
            tracking.needed(result.kernel)
        return result
    result = tuning.settle(job).native
    if job.work.id and "replay" not in session.settings.modes:
        tuner._memory_cache[job.key] = result
    return result


class _TilelangTuning(Tuning):
    """Runs copies of the program's tuner, each with the parts of `run` that it must not do taken out."""

    def __init__(self, tuner: Any, run: Callable[[Any], Any]) -> None:
        self._tuner, self._run = tuner, run
        self.key = self._find_key()
        args, keywords = tuner._kernel_parameters or ((), ())
        self._call = call = _Call.of(tuner.fn, _readable(args), {k: _readable(v) for k, v in keywords})
        given = call.named()
        self.is_given_a_config = not tuner.configs or any(
            name in tuner.configs[0] for name in _Call(call.function, args, dict(keywords)).named()
        )
        self.checked = not tuner.profile_args.skip_check
        self.kernel_id = f"{call.function.__module__}::{call.function.__qualname__}"
        self.record_key = json.dumps([f"{name}={stable_repr(given[name])}" for name in sorted(given)])
        self.work = Work(TUNING, "main", call.function.__name__, call_text(call.args, call.kwargs))
        self.work.gpu, self.work.traits = partial(_current_gpu, initialise=True), self._traits
        self.work.not_cacheable = self._why_not_stored()
        if not self.work.not_cacheable:
            self.work.places = places("autotuner", self.key)

    def _find_key(self) -> Any:
        def stop(*args: Any) -> None:
            self._tuner.configs = probe.configs  # `run` has called it, if it was a function
            raise _Keyed(self._tuner.generate_cache_key(*args))

        probe = copy.copy(self._tuner)
        probe.generate_cache_key = stop
        try:
            self._run(probe)
        except _Keyed as keyed:
            return keyed.args[0]
        raise NotImplementedError("AutoTuner.run made no key")

    def _why_not_stored(self) -> str | None:
        env = _module().env
        if not env.is_cache_enabled() or env.is_autotune_cache_disabled():
            return "tilelang's disk cache is off"
        if self._tuner.compile_args.execution_backend == "torch":
            return "the torch backend saves nothing"
        return (
            "tilelang saves no tuning that has ref_prog, supply_prog or given inputs"
            if self.key is None
            else None
        )

    def _traits(self) -> dict[str, Any]:
        candidates = short_hash(as_json(self._tuner.configs))
        return _compiler(self._tuner.compile_args.target) | {
            "source": self._call.source(),
            "candidates": candidates,
        }

    def _compile_config(self, sweep: Any, /, **config: Any) -> Any:
        """Runs on the tuner's threads, which inherit no context."""
        tuner = self._tuner
        call = self._call._replace(
            kwargs=self._call.kwargs | {k: v for k, v in config.items() if k[:2] != "__"}
        )
        with within(sweep=sweep, call=call):
            if compile_config := tuner.jit_compile or getattr(tuner, "_default_compile", None):
                return compile_config(**config)
            return tuner.compile_args.compile_program(tuner.fn(**config))

    def _time(self, configs: Any) -> Winner:
        probe = copy.copy(self._tuner)
        probe.configs, probe._memory_cache = configs, {}
        probe._load_result_from_disk = probe._save_result_to_disk = lambda *args: None
        probe.jit_compile = partial(self._compile_config, context.sweep)
        return _as_winner(self._run(probe))

    def load(self) -> Winner | None:
        result = theirs(self._tuner._load_result_from_disk)(self.key)
        return result and _as_winner(result)

    def sweep(self, store: bool) -> Winner:
        winner = self._time(self._tuner.configs)
        if store and self.work.places:
            with session.bookkeeping():
                self._tuner._save_result_to_disk(self.key, winner.native)
        return winner

    def time_again(self, stored: Winner) -> Winner | None:
        """tilelang keeps only the best timing, so the stored winner gets a sweep of its own."""
        with suppress(RuntimeError, ValueError):  # it failed, or is no candidate
            return self._time(
                [config for config in self._tuner.configs if as_json(config) == stored.config][:1]
            )
        return None

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "autotuner", self.key)
            winner.native.save_to_disk(path)
            files = {f.name: File.of(f.read_bytes(), f.stat().st_mode & 0o777) for f in path.iterdir()}
        return [(self.work.places[0], files)]

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        candidate = next((each for each in self._tuner.configs if as_json(each) == config), None)
        return Winner({"kwargs": config}, None, dict(candidate or config)), candidate is not None

    def prepare(self, winner: Winner) -> Winner:
        if not isinstance(winner.native, dict):  # a result holds its kernel
            return winner
        module, arguments = _module("autotuner.tuner"), dict(winner.native)
        if hasattr(module, "_PASS_CONFIGS_KEY"):
            arguments[module._PASS_CONFIGS_KEY] = arguments.pop("pass_configs", None)
        kernel = theirs(self._compile_config)(None, **arguments)
        tracking.needed(kernel)
        kernel.update_tuner_result(latency=None, config=winner.native, ref_latency=None)
        result = module.AutotuneResult(
            config=winner.native, libcode=kernel.get_kernel_source(), func=kernel.prim_func, kernel=kernel
        )
        return winner._replace(native=result)


def _as_winner(result: Any) -> Winner:
    return Winner({"kwargs": as_json(result.config)}, measured(result.latency), result)


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def _readable(value: Any) -> Any:
    """The tuner has reduced each tensor to ("tensor", dtype, shape, strides)."""
    if type(value) is not tuple:
        return value
    if len(value) == 4 and isinstance(value[0], str) and value[0] == "tensor":
        return _Tensor(value[1], value[2])
    return tuple(map(_readable, value))
