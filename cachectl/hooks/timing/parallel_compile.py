"""Compiling a sweep's candidates on several threads, before the GPU is reserved to time them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cachectl.hooks.request import gpu
from cachectl.hooks.request.context import context, within
from cachectl.hooks.session import session
from cachectl.parallel import usable_cores


def compile_all(compiles: Sequence[Callable[[], Any]], most_threads: int | None = None) -> list[Any]:
    """What each function returned, or the exception that it raised."""
    sweep = context.sweep

    def attempt(compile: Callable[[], Any]) -> Any:
        try:
            with within(sweep=sweep):
                return compile()
        except Exception as error:
            return error

    threads = min(most_threads or usable_cores(), session.settings.max_workers)
    pool = ThreadPoolExecutor(threads, "cachectl-compile", gpu.device_selector())
    try:
        return list(pool.map(attempt, compiles))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, only the running compiles are waited for
