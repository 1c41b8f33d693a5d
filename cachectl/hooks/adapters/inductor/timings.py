"""What Inductor times while it builds a graph: max-autotune's races, fusions, and single values such as a padding."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from cachectl.formats.inductor import TIMINGS
from cachectl.hooks.adapters.inductor.graph_choices import Fusion, Race, Value
from cachectl.hooks.adapters.inductor.requests import new_request, place_of_file
from cachectl.hooks.explain import Cause
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import misses, tracking
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import find_or_fetch, serve
from cachectl.hooks.timing import turns

_NOT_TIMED = Cause("first time", "Inductor times this to choose a padding or a schedule")


def _request(cache: Any, name: str) -> Request:
    return new_request(TIMINGS, name, place_of_file(str(cache.get_local_cache_path())))


def look_up_race(
    original: Hook, cache: Any, choices: Any, op: str, inputs: str, benchmark: Any, *args: Any, **kwargs: Any
) -> Any:
    race = Race(choices, op, inputs, *args, *kwargs.values())
    if benchmark is None:  # Inductor asks whether it has to compile the choices
        pinned = race.expected()
        return pinned or _look_up_race(original, cache, choices, op, inputs, None, *args, **kwargs)
    if pinned := race.replayed():
        return pinned
    timings = _look_up_race(original, cache, choices, op, inputs, benchmark, *args, **kwargs)
    if timings:
        race.note(timings)
    return timings


def _look_up_race(
    original: Hook, cache: Any, choices: Any, op: str, inputs: str, benchmark: Any, *args: Any, **kwargs: Any
) -> Any:
    request = _request(cache, op)
    if not sys.modules["torch._inductor.config"].autotune_local_cache:
        request.not_cacheable = "Inductor's cache of timings is off"

    def lacks_timings() -> bool:
        return benchmark and len(original(cache, choices, op, inputs, None, *args, **kwargs)) < len(choices)

    entry = find_or_fetch(request, lacks_timings) if request.id else None

    def measure(*args: Any, **kwargs: Any) -> Any:
        with misses.recording_miss(request), turns.gpu_exclusive():
            return benchmark(*args, **kwargs)

    timings = original(cache, choices, op, inputs, benchmark and measure, *args, **kwargs)
    if request.build_seconds is not None:
        tracking.record_build(request, overrules=entry is not None)
    elif timings and entry:
        tracking.record_hit(request, entry)
    return timings


def look_up_value(original: Hook, cache: Any, *keys: str) -> Any:
    """An absent value is no miss yet, since a pass may go on without measuring it."""
    choice = Value(keys)
    if choice.has_pin() and (pinned := choice.replayed()) is not None:
        return pinned
    request, look_up = _request(cache, "timing"), partial(original, cache, *keys)
    entry = find_or_fetch(request, lambda: look_up() is None)
    value = look_up()
    if entry and value is not None:
        tracking.record_hit(request, entry)
    if value is not None:
        choice.note_unpinned(value)
    return value


def store_value(original: Hook, cache: Any, *keys: str, value: Any) -> None:
    Value(keys).note_unpinned(value)
    request = _request(cache, "timing")
    request.refine = lambda cause: _NOT_TIMED
    # Inductor rewrites the whole file, so without the lock ranks would drop each other's values.
    with serve(request, lambda: None, may_fetch=lambda: False), misses.measuring(request, build_seconds=None):
        original(cache, *keys, value=value)


def time_fusion(original: Hook, scheduling: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """A template is fused with its neighbours if that is faster, and may win only then."""
    fusion = Fusion(module)
    if (pinned := fusion.replayed()) is not None:
        return pinned, module.__file__
    milliseconds, path = original(scheduling, module, *args, **kwargs)
    fusion.note(milliseconds)
    return milliseconds, path
