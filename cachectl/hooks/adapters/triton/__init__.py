"""Triton 3.4 and later."""

from __future__ import annotations

import os
import sys
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton
from triton.runtime import Autotuner, JITFunction, build
from triton.runtime.cache import FileCacheManager

from cachectl.formats.triton import SWITCHED_PTXAS
from cachectl.hooks.patching import Hook, Patches, deferred, instances
from cachectl.hooks.session import session

STORED_BY_HOOKS = "_cachectl_stores_results"  # set on a tuner that would store nothing by itself
# What a probe may ask for.
FRONT_END, KERNEL_KEY = "the module that the front end makes", "the key of a kernel"
_kernels, _tuner = deferred(f"{__name__}.kernels"), deferred(f"{__name__}.tuner")
_timers, _two_ptxas = deferred(f"{__name__}.timers"), deferred(f"{__name__}.two_ptxas")


def patch(patches: Patches) -> None:
    # Triton's listeners are single slots that the program may take, so none is used.
    patches.wrap_everywhere("triton", triton.compiler.compile, _kernels("compile_kernel"))
    builder = getattr(build, "_compile_so", None) or build.compile_module_from_src
    patches.wrap_everywhere("triton", builder, _kernels("build_module"))
    patches.wrap(FileCacheManager, "__init__", _kernels("open_directory"))
    patches.wrap(FileCacheManager, "get_group", _kernels("get_group"))
    patches.wrap(FileCacheManager, "get_file", _kernels("get_file"))
    patches.wrap(FileCacheManager, "put", _kernels("put"))
    patches.wrap(JITFunction, "_call_hook", _kernels("call_jit_hook"))
    llvm = getattr(triton._C.libtriton, "llvm", None)
    if hasattr(llvm, "link_extern_libs"):  # a fork of Triton may lack it
        patches.wrap(llvm, "link_extern_libs", deferred(f"{__name__}.libdevice")("link"))
    if asynchronous := sys.modules.get("triton.runtime._async_compile"):  # from 3.5
        patches.wrap(asynchronous.AsyncCompileMode, "submit", _kernels("submit_compile"))
    if hasattr(triton.compiler.compiler, "get_cache_key"):  # from 3.5
        patches.wrap(triton.compiler.compiler, "get_cache_key", _cache_key)
    else:  # `compile` builds the key's text itself, which shows only where it is hashed
        hashlib = SimpleNamespace(**vars(triton.compiler.compiler.hashlib))
        patches.wrap(hashlib, "sha256", _hash_cache_key)
        patches.set(triton.compiler.compiler, "hashlib", hashlib)
    patches.wrap(Autotuner, "__init__", partial(_create_tuner, patches))
    patches.wrap(Autotuner, "check_disk_cache", _tuner("check_disk_cache"))
    patches.wrap(triton.testing, "do_bench", _timers("do_bench"))


def adopt_existing(patches: Patches) -> None:
    for function in instances(JITFunction):
        if "compile" in vars(function):  # copied at its first launch
            patches.set(function, "compile", triton.compiler.compile)
    for tuner in instances(Autotuner):
        _adopt(patches, tuner)


def forget_tunings() -> None:
    for tuner in instances(Autotuner):
        if isinstance(tuner.cache, dict):
            tuner.cache.clear()
        _watch_single_config(tuner)


def _is_ptxas_switched() -> bool:
    switched = os.environ.get(SWITCHED_PTXAS)
    return bool(switched) and switched == os.environ.get("TRITON_PTXAS_PATH")


def _cache_key(original: Hook, *args: Any, **kwargs: Any) -> Any:
    own = original(*args, **kwargs)
    return _two_ptxas("cache_key")(own) if _is_ptxas_switched() else own


def _hash_cache_key(original: Hook, data: bytes = b"", **kwargs: Any) -> Any:
    if _is_ptxas_switched():
        data = os.fsencode(_two_ptxas("cache_key")(os.fsdecode(data)))
    return original(data, **kwargs)


def _create_tuner(patches: Patches, original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> None:
    original(tuner, *args, **kwargs)
    _adopt(patches, tuner)


def _adopt(patches: Patches, tuner: Any) -> None:
    """With `cache_results`, every tuning goes through `check_disk_cache`, and no warm launch does."""
    with session.warn_on_failure():
        if not tuner.cache_results and not triton.knobs.runtime.interpret:
            patches.set_weakly(tuner, "cache_results", True)
            setattr(tuner, STORED_BY_HOOKS, True)
        _watch_single_config(tuner)


def _watch_single_config(tuner: Any) -> None:
    if "record" in session.settings.modes and len(tuner.configs) == 1:
        _tuner("record_every_key")(tuner)
