"""Inductor's tunings of one kernel, at its first launch."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Any

from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from cachectl.formats.inductor import GRAPH, WINNER
from cachectl.formats.inductor.keys import key_of_file, kind_at, stem_of
from cachectl.formats.triton import KERNEL as TRITON_KERNEL
from cachectl.hooks.adapters.inductor import choices
from cachectl.hooks.adapters.inductor.record_names import name_of_kernel
from cachectl.hooks.adapters.inductor.requests import new_request, place, place_of_file, record_needed
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import gpu, misses, tracking
from cachectl.hooks.serve.context import within
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import find_or_fetch, find_sound, serve
from cachectl.hooks.session import session
from cachectl.hooks.timing import turns
from cachectl.model.entry import Entry
from cachectl.model.names import KernelName
from cachectl.model.private_texts import digest_of

_KERNELS_PACKAGE = "torch._inductor.runtime.compile_tasks"  # Inductor imports each kernel's file below it


def _request(meta: dict[str, Any], filename: str | None, cache: Any) -> Request:
    name, path = meta.get("kernel_name"), cache and cache.local_cache and cache.local_cache[1]
    is_stored = path and kind_at(key_of_file(path)) == WINNER
    request = new_request(WINNER, name, place_of_file(path) if is_stored else None)
    request.not_cacheable = None if is_stored else "Inductor's cache of winners is off"
    request.enclosing_build = None  # a winner is read while its graph is built, but tuned afterwards
    if name and filename:
        module = f"{_KERNELS_PACKAGE}.{stem_of(filename)}"
        request.kernel = KernelName(name, module, name, f"{key_of_file(filename)}:1")
    return request


def request_of(tuner: Any) -> Request:
    return _request(tuner.inductor_meta, tuner.filename, cache_of(tuner))


def replay_fact(tuner: Any) -> dict[str, Any]:
    """With it, any state that holds the winner can be replayed."""
    name = name_of_kernel(tuner)
    return {"replay": [name.kernel, name.key]}


def open_winner(original: Hook, meta: dict[str, Any], filename: str, *args: Any, **kwargs: Any) -> Any:
    cache = original(meta, filename, *args, **kwargs)
    request = _request(meta, filename, cache)
    # A replay knows only at the launch whether this winner runs.
    if request.id and (entry := find_or_fetch(request)) and "replay" not in session.settings.modes:
        tracking.record_hit(request, entry)
    return cache


def follow_the_cache(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """A tuner from a graph's pickle has absolute paths, which are wrong if the cache was copied or moved."""
    if tuner.filename and kind_at(key_of_file(tuner.filename)):
        tuner.filename = _in_current_cache(tuner.filename)
        if (cache := cache_of(tuner)) and cache.local_cache:
            cache.local_cache = cache.local_cache[0], _in_current_cache(cache.local_cache[1])
            if len(tuner.compile_results) == 1 and "replay" not in session.settings.modes:
                # The graph has the winner, but a replay of this run needs it.
                record_needed(request_of(tuner))
    as_built = tuner.autotune_cache_info or {}
    result = original(tuner, *args, **kwargs)
    # torch 2.16 forgets that the graph was built with a winner, and races that against a yet smaller block.
    if as_built.get("autotune_cache_state") == "hit":
        tuner.autotune_cache_info = as_built
    return result


def _in_current_cache(path: str) -> str:
    cache, key = place(key_of_file(path))
    return os.path.join(cache.path, key)


def cache_of(tuner: Any) -> Any:
    return getattr(tuner.save_cache_hook, "__self__", None)


def load_binary(original: Hook, result: Any) -> Any:
    """The static launcher takes a binary from Triton's cache, without Triton. Its graph may have no copy."""
    from cachectl.hooks.adapters.triton import kernels  # a machine without a GPU may have no Triton

    key = triton_heuristics.triton_hash_to_path_key(result.kernel.hash)
    directory = os.path.join(triton_cache_dir(result.compile_meta.get("device", 0)), key)
    request = Request(TRITON_KERNEL, result.kernel.name, places=[kernels.place(directory)], gpu=gpu.in_use)
    if os.path.isdir(directory) or find_or_fetch(request):
        record_needed(request)
    return original(result)


def compile_candidates(original: Hook, *args: Any, **kwargs: Any) -> Any:
    """A worker process knows nothing of the graph that it compiles for."""
    with within(enclosing_build=GRAPH):
        return original(*args, **kwargs)


def choose_winner(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph is saved before its kernels are tuned, so each winner needs a lock of its own."""
    if tuner.inductor_meta.get("coordinate_descent_tuning"):
        if launcher := _result_of_earlier_descent(tuner):
            tuner.launchers = [launcher]
            return None
        return search(original, tuner, *args, **kwargs)
    give_a_cache(tuner)
    request = request_of(tuner)
    # The remote was asked when the kernel was loaded.
    with serve(request, partial(_adopt_stored_winner, tuner, request), may_fetch=lambda: False) as winner:
        return None if winner else search(original, tuner, *args, **kwargs)


def descend(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """torch 2.11 forgets that a winner is final if the graph holds its binary, and descends at every start."""
    return _result_of_earlier_descent(tuner) or search(original, tuner, *args, **kwargs)


def give_a_cache(tuner: Any) -> None:
    """A kernel with one config has no cache, and may still get a second config, if it uses many registers."""
    meta = tuner.inductor_meta
    if tuner.save_cache_hook is None and tuner.filename and not meta.get("force_disable_caches"):
        configs = triton_heuristics.hash_configs([launcher.config for launcher in tuner.launchers])
        cache = AutotuneCache.create(meta, tuner.filename, configs)
        tuner.save_cache_hook = cache and cache.save


def _adopt_stored_winner(tuner: Any, request: Request) -> Entry | None:
    entry = find_sound(request) if request.id else None
    if entry is None:
        return None
    best = _read_winner(tuner)
    if winners := [launcher for launcher in tuner.launchers if launcher.config is best]:
        tuner.launchers = winners[:1]
        tracking.record_hit(request, entry)
    return entry if winners else None


def _read_winner(tuner: Any) -> Any:
    return cache_of(tuner).read_best(tuner.inductor_meta, [launcher.config for launcher in tuner.launchers])


def _result_of_earlier_descent(tuner: Any) -> Any:
    """A launcher, or None. A winner that appeared after the kernel was loaded may be only a starting point."""
    was_stored = (tuner.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
    best = _read_winner(tuner) if was_stored and cache_of(tuner) else None
    if not getattr(best, "found_by_coordesc", False):
        return None
    values_of = triton_heuristics.triton_config_to_hashable
    for launcher in tuner.launchers:
        if values_of(launcher.config) == values_of(best):
            launcher.config.found_by_coordesc = True
            return launcher
    return compile_launcher(tuner, best)


@as_framework_call
def compile_launcher(tuner: Any, config: Any) -> Any:
    if tuner.fn.fn is None:  # a tuner that was pickled has lost its function
        tuner.fn = tuner._reload_kernel().fn
    return tuner._precompile_config(config).make_launcher()


def search(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    request = request_of(tuner)
    # These winners are never validated, so a warm-up's other workers pause now.
    with (
        misses.measuring(request, **replay_fact(tuner)) as facts,
        turns.gpu_exclusive() as is_alone,
        within(enclosing_build=WINNER),
    ):
        facts["contended"] = None if is_alone else True
        launcher = original(tuner, *args, **kwargs)
    with session.warn_on_failure():
        winner = config_of((launcher or tuner.launchers[0]).config)
        choices.log(request, name_of_kernel(tuner), winner, bool(request.id), facts["contended"])
    return launcher


def config_of(config: Any) -> dict[str, Any]:
    """As Inductor stores a winner. A user's own config may have values that JSON cannot hold."""
    fields = triton_heuristics.config_to_dict(config)
    fields |= {"extra_options": extra} if (extra := getattr(config, "extra_options", None)) else {}
    return dict(json.loads(json.dumps(fields, default=lambda value: digest_of(str(value)))))


def choose_sub_kernel(original: Hook, call: Any, *args: Any, **kwargs: Any) -> Any:
    request = new_request(WINNER, "multi_kernel", None)
    request.not_cacheable = "cachectl does not carry the choices of `triton.multi_kernel`"
    with misses.recording_miss(request), turns.gpu_exclusive():
        return original(call, *args, **kwargs)
