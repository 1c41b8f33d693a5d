"""What stands in for `triton.testing.do_bench` while a tuner times its candidates."""

from __future__ import annotations

import math
from typing import Any

from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import gpu
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.timing import device_timer

_DEFAULT_MILLISECONDS: dict[str, float] = {"warmup": 25, "rep": 100}
_GLANCE = {"warmup": 0.5, "rep": 1.5}  # milliseconds
_FAR_BEHIND = 1.15
_LAUNCHES, _FLUSH_MILLISECONDS = 40, 0.1  # for a contender; the timer empties the L2 cache before each launch


def do_bench(original: Hook, launch: Any, *args: Any, **options: Any) -> Any:
    """Replaced here and not on the tuner, because libraries such as fla give the tuner a wrapper around it."""
    timer = context.timer
    is_plain = options.get("quantiles") and not args and options.keys() <= {"quantiles", "warmup", "rep"}
    if not (timer and is_plain and gpu.is_usable()):
        return original(launch, *args, **options)
    with within(timer=None):  # a launch may run a tuning of its own
        return timer(original, launch, **options)


def precise_timer(original: Hook, launch: Any, quantiles: Any, **budget: Any) -> Any:
    times = as_framework_call(device_timer.quantiles)(launch, quantiles)
    return times if len(times) > 1 else times[0]


class QuickTimer:
    """Triton's own timer for one sweep, with only as many launches as it takes to find the fastest.

    By default each candidate gets 125 ms, which is a thousand launches of a short kernel.
    """

    def __init__(self) -> None:
        self._fastest = math.inf

    def __call__(self, original: Hook, launch: Any, quantiles: Any, **budget: Any) -> Any:
        named = _DEFAULT_MILLISECONDS | budget
        if len(quantiles) < 2 or any(named[name] > usual for name, usual in _DEFAULT_MILLISECONDS.items()):
            # The program asks for more care than usual.
            return original(launch, quantiles=quantiles, **budget)
        times = original(
            launch, quantiles=quantiles, **{name: min(named[name], _GLANCE[name]) for name in named}
        )
        if min(times) <= _FAR_BEHIND * self._fastest:
            rep = min(named["rep"], _LAUNCHES * (times[0] + _FLUSH_MILLISECONDS))
            budget = {"warmup": rep / 4, "rep": rep} if named == _DEFAULT_MILLISECONDS else named
            times = original(launch, quantiles=quantiles, **budget)
            self._fastest = min(self._fastest, times[0])
        return times
