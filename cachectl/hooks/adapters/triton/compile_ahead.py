"""Compiling a tuning's candidates in parallel, ahead of the sweep that then finds them done.

The front end runs on the tuner's thread: it reads the program's state, changes Python's warning filters, and holds
the GIL anyway. The rest of a compile hardly holds it, and goes to another thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton

from cachectl.hooks.adapters.triton.kernels import KernelCall, why_not_cacheable
from cachectl.hooks.serve import locking
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.serving import find_sound
from cachectl.hooks.serve.tuning import result_or_error
from cachectl.hooks.timing.parallel_compile import Compilers


def compile_ahead(configs: Iterable[Any], ask_for_compile: Callable[[Any], Any]) -> list[Any]:
    """Returns the configs that have failed. The sweep compiles whatever is not done here, in its own way."""
    if why_not_cacheable() or _is_dumping() or not (work := context.shared_work):
        return []
    failed: list[Any] = []
    launchers: set[str] = set()

    def finish(config: Any, call: KernelCall) -> None:
        # A failure may come from compiling so much at once, so the sweep tries again.
        if isinstance(kernel := result_or_error(call.compile), Exception):
            failed.append(config)
        else:
            work.compiles[call.name_in_tuning] = lambda: kernel
            _build_launcher(kernel.src, kernel.metadata, launchers)

    with Compilers() as compilers:
        for config in sorted(configs, key=_work_per_warp, reverse=True):
            call = result_or_error(partial(ask_for_compile, config))
            if not (isinstance(call, KernelCall) and call.program):
                continue
            # With a tensor descriptor, the launcher depends on how the compile has lowered it.
            if not launchers and "tensordesc" not in repr(call.src.signature):
                with compilers.slot() as start:
                    start(partial(_build_launcher, call.src, SimpleNamespace(), launchers))
            with compilers.slot() as start:
                if not _is_left_to_us(call):
                    continue
                if isinstance(result_or_error(call.program.module_text), Exception):
                    failed.append(config)
                    work.compiles[call.name_in_tuning] = call.compile  # which raises that error
                else:
                    start(partial(finish, config, call))
    return failed


def _is_left_to_us(call: KernelCall) -> bool:
    call.find_place()
    return not (locking.is_being_built(call.request) or find_sound(call.request))


def _work_per_warp(config: Any) -> float:
    """Large blocks on few warps take longest to compile, so they start first."""
    sizes = (value for value in config.kwargs.values() if type(value) is int and 0 < value < 1 << 20)
    return float(math.prod(sizes) / (config.num_warps or 1))


def _is_dumping() -> bool:
    """The dumps of several compiles would be mixed."""
    names = triton._C.libtriton.get_cache_invalidating_env_vars()
    return any(word in name for name in names for word in ("DUMP", "DEBUG", "TIMING"))


def _build_launcher(src: Any, metadata: Any, built: set[str]) -> None:
    """Before Triton 3.7 a launcher is compiled from C. The first launch then finds it cached."""
    shape = repr([src.signature, getattr(metadata, "tensordesc_meta", None) or None])
    if shape not in built:
        built.add(shape)
        # It is built before the rest of the metadata is read, and the launch meets any real error again.
        with suppress(Exception):
            triton.runtime.driver.active.launcher_cls(src, metadata)
