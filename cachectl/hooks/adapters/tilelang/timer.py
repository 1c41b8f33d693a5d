"""tilelang's timer, which the fixture `benchmark_timer` uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def time_in_milliseconds(function: Callable[[], object], **overrides: Any) -> Any:
    """One time, or one for each quantile that was asked for."""
    from tilelang.profiler.bench import do_bench

    return do_bench(function, **{"backend": "cupti", "warmup": 0, "rep": 30, **overrides})
