"""Compiled graphs.

`_compile_fx_inner` looks a graph up, compiles it and saves it, in three calls. So the key's lock is taken in the
first, and kept until that function returns. A function that hits looks its graphs up too, but never compiles.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from cachectl.formats.inductor import CODE, GRAPH, OPERATORS
from cachectl.formats.inductor.key_parts import GRAPH_CODE, INPUT, KeyParts, key_parts, signature_of
from cachectl.formats.inductor.keys import graph_key, kind_at, source_key
from cachectl.formats.inductor.links import OTHER_COMPILERS
from cachectl.hooks.adapters.inductor import (
    directories,
    dynamo_state,
    extensions,
    holders,
    library_programs,
    programs,
)
from cachectl.hooks.adapters.inductor.choices import collecting, needs_every_choice
from cachectl.hooks.adapters.inductor.functions import current_trace
from cachectl.hooks.adapters.inductor.reasons import compared_by_key, shown_reason
from cachectl.hooks.adapters.inductor.requests import name_after_function, new_request, place, record_needed
from cachectl.hooks.explain import Cause
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import changes, hook_store, misses, tracking
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import find_or_fetch, find_sound, serve
from cachectl.hooks.session import session
from cachectl.model.entry import Entry
from cachectl.model.program_keys import key_for_program

_OTHER_KERNELS = "the kernels of a graph that are neither Triton nor C++"
_CPU_TENSOR = re.compile(r"torch\.Size\(\[[^\]].*device\(type='cpu'")  # a scalar takes no vector code
_MISS = None, {"cache_status_detailed": "full_miss"}
_OTHER_GUARDS = Cause("new shape", "the cached graph is for another range of sizes")

_keys_in_use: dict[str, str] = {}  # by Inductor's key, under which it goes on to save the graph


@dataclass
class _GraphCall:
    """One call of `_compile_fx_inner`, or one lookup outside of it, which has no `locks`."""

    locks: ExitStack | None = None
    request: Request | None = None
    why_not_cacheable: str = "the graph cache is off, or the graph is stored only inside its function"
    program: programs.GraphProgram | None = None
    traced: Any = None  # the graph, unless it is looked up for a function that has hit
    may_wait: bool = True
    extended: Entry | None = None  # the key has a graph already, for other sizes


def _current_call() -> _GraphCall | None:
    return context.call if isinstance(context.call, _GraphCall) else None


def load_or_compile(original: Hook, *args: Any, **kwargs: Any) -> Any:
    directories.leave_if_debugging()
    trace = current_trace()
    holders.report_unpinnable_options()
    with ExitStack() as locks, within(call=(call := _GraphCall(locks))), collecting() as made:
        if trace.is_passed_over:  # its function is never loaded, so it must not hold a graph's only copy
            locks.enter_context(sys.modules["torch._functorch.config"].patch(bundled_autograd_cache=False))
        libraries = library_programs.used_in_this_compile()
        first = len(libraries)
        graph = original(*args, **kwargs)
        if call.request and call.request.id and call.program and call.request.build_seconds is not None:
            facts = call.program.facts(libraries[first:], call.extended)
            facts |= {OPERATORS: trace.operators} if trace.operators else {}
            facts |= holders.facts(made, call.extended)
            tracking.record_build(call.request, overrules=call.extended is not None, **facts)
            _record_sources(call.request, graph)
        return graph


def prepare_key(original: Hook, graph: Any, *args: Any, **kwargs: Any) -> Any:
    key, details = original(graph, *args, **kwargs)
    if call := _current_call():
        call.traced = graph
        if key is None:
            call.why_not_cacheable = shown_reason(details.get("cache_bypass_reason"), graph)
        elif problem := extensions.why_unprovable(graph):
            key, details = None, {"cache_state": "bypass", "cache_bypass_reason": problem}
            call.why_not_cacheable, details["cache_event_time"] = problem, time.time_ns()
    return key, details


def load_with_key(original: Hook, key: str, debug_lines: list[str], *args: Any, **kwargs: Any) -> Any:
    directories.leave_if_read_only(directories.TRITON)  # a hit writes its binaries there
    call, parts = _current_call() or _GraphCall(), key_parts(debug_lines)
    call.may_wait, _keys_in_use[key] = not _compiles_in_step_with_other_ranks(parts), key
    request = _describe(call, key, parts)
    if needs_every_choice():
        usual = find_or_fetch(request)
        _keys_in_use[key] = holders.key_for_graph(key, usual)
        request = _describe(call, _keys_in_use[key], parts)
        if usual and _keys_in_use[key] != key:
            request.refine = lambda cause: holders.why_passed_over(usual)
    with within(call=call):
        return original(_keys_in_use[key], debug_lines, *args, **kwargs)


def _describe(call: _GraphCall, key: str, parts: KeyParts) -> Request:
    call.request = request = _request(key, parts)
    is_on_cpu = any(_CPU_TENSOR.search(part.value) for name, part in parts.items() if name.startswith(INPUT))
    call.program = program = programs.GraphProgram(request, is_on_cpu, call.traced)
    request.refine = lambda cause: program.explain(cause) or compared_by_key(request, parts, cause)
    return request


def _request(key: str, parts: KeyParts) -> Request:
    request = new_request(GRAPH, None, place(graph_key(key)))
    name_after_function(request, signature_of(parts))
    request.call = short_hash(request.arguments, [part.hash for name, part in parts.items() if INPUT in name])
    return request


def _compiles_in_step_with_other_ranks(parts: KeyParts) -> bool:
    """Such a compile may run collectives, which would hang if another rank waited for it and then skipped it."""
    is_tuned_together = getattr(sys.modules["torch._inductor.config"], "distributed_max_autotune_gemm", False)
    return is_tuned_together or (GRAPH_CODE in parts and "c10d" in parts[GRAPH_CODE].value)


def look_up_graph(original: Hook, key: str, inputs: Any, local: bool, *args: Any, **kwargs: Any) -> Any:
    call, look_up = _current_call(), partial(original, key, inputs, local, *args, **kwargs)
    if not (call and (request := call.request)):
        return _look_up_by_key(key, look_up) if local else look_up()
    if not local:
        request.not_cacheable = "only torch's own remote cache is on"
        return _from_elsewhere(request, look_up())

    entry = None

    def load() -> Any:
        nonlocal entry
        entry = find_sound(request)
        programs.follow_key(key, request)
        request.lacks_a_part = entry is not None
        return _load_sound(request, entry, look_up) if entry else None

    with ExitStack() as own_lock:
        result = (call.locks or own_lock).enter_context(serve(request, load, may_wait=call.may_wait))
        changes.set_aside_unusable(request)
    if result is None and request.lacks_a_part:
        call.extended, request.refine = entry, lambda cause: _OTHER_GUARDS._replace(nearest=entry)
    return result or (_MISS if request.outdated else _from_elsewhere(request, look_up()))


def _from_elsewhere(request: Request, result: Any) -> Any:
    """torch's own remote cache may have the graph."""
    if result[0] is not None:
        holders.account_for(request, None)
    return result


def _look_up_by_key(key: str, look_up: Callable[[], Any]) -> Any:
    """For a program that has kept the key itself, as vLLM does. Without a trace, no fetched graph could be proved."""
    directories.leave_if_read_only(directories.TRITON)
    _keys_in_use.pop(key, None)
    request = new_request(GRAPH, None, place(graph_key(key)))
    entry = programs.find_without_trace(request)
    programs.follow_key(key, request)
    if request.outdated:
        return _MISS
    request.name = entry and (entry.function or entry.name)
    return (entry and not request.damage and _load_sound(request, entry, look_up)) or look_up()


def _load_sound(request: Request, entry: Entry, look_up: Callable[[], Any]) -> Any:
    """What the lookup returned, if that was a hit."""
    library_programs.learn_from(entry)
    started = time.monotonic()
    result = look_up()
    if result[0] is None:
        return None
    # A kernel that is missing is built during the load, and that time is not saved.
    session.log("loaded", id=request.id, seconds=round(time.monotonic() - started, 3))
    tracking.record_hit(request, entry)
    holders.account_for(request, entry)
    if OTHER_COMPILERS in entry.links:
        session.log("unwatched", what=_OTHER_KERNELS)
        session.warn(_OTHER_KERNELS, f"cannot watch {_OTHER_KERNELS}, so their compiles go unseen")
    _record_sources(request, result[0], entry)
    return result


def _record_sources(graph: Request, compiled: Any, entry: Entry | None = None) -> None:
    """Record the graph's Python files as needed: a read-only cache needs the wrapper, and winners their names."""
    with session.warn_on_failure():
        entry = entry or (hook_store.find(graph.places[0]) if graph.id else None)
        if entry is None:
            return
        for key in map(source_key, entry.links):
            if kind_at(key) == CODE:
                source = new_request(CODE, None, graph.places[0]._replace(key=key))
                if key == source_key(getattr(compiled, "cache_key", "")):  # the wrapper
                    source.kernel, source.call = graph.kernel, key
                record_needed(source, entry.built_at)


def compile_graph(original: Hook, *args: Any, **kwargs: Any) -> Any:
    call = _current_call() or _GraphCall()
    if call.request is None:
        call.request = new_request(GRAPH, None, None)
        name_after_function(call.request, None)
        call.request.not_cacheable = call.why_not_cacheable
    if call.request.id and current_trace().is_dynamic:
        dynamo_state.note_dynamic_build()
    with misses.recording_miss(call.request), within(call=None, enclosing_build=GRAPH):
        return original(*args, **kwargs)


def directory_for_key(original: Hook, cache: Any, key: str) -> str:
    key = _keys_in_use.get(key, key)
    return key_for_program(original(cache, key), programs.program_in_key(key))
