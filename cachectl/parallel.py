"""Spreading a long loop over the cores. Only the command line turns this on: a library must not fork its host."""

from __future__ import annotations

import fcntl
import marshal
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar

T = TypeVar("T")

MINIMUM_ITEMS = 2000
_PIPE_BYTES = 1 << 20
_MAX_WORKERS = 8

_workers = 1


def enable() -> None:
    global _workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    _workers = min(cores, _MAX_WORKERS)


def spread(function: Callable[[T], Any], items: Sequence[T], chunk_size: int = 250) -> Iterator[Any]:
    """Like `map`, for a function that changes nothing and returns what `marshal` can carry."""
    if _workers == 1 or len(items) < MINIMUM_ITEMS:
        yield from map(function, items)
        return
    chunks = [items[start : start + chunk_size] for start in range(0, len(items), chunk_size)]
    with ExitStack() as stack:
        pipes: list[IO[bytes] | None] = []
        for number in range(_workers):
            pipes.append(_start(function, chunks[number::_workers], pipes, stack))
        for number, chunk in enumerate(chunks):
            # Where a worker is missing or has died, its share is done here, and any error raised here.
            yield from _receive(pipes[number % _workers]) or map(function, chunk)


def _start(
    function: Callable[[T], Any], chunks: list[Sequence[T]], others: list[IO[bytes] | None], stack: ExitStack
) -> IO[bytes] | None:
    reader, writer = os.pipe()
    with suppress(OSError, AttributeError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    try:
        # A progress bar or a bundle's writer may be running in a thread. Workers touch neither.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
    except OSError:
        os.close(reader)
        os.close(writer)
        return None
    if pid == 0:
        try:
            for descriptor in (reader, *(pipe.fileno() for pipe in others if pipe)):
                os.close(descriptor)  # so that each worker ends when the parent stops reading
            with open(writer, "wb") as pipe:
                for chunk in chunks:
                    results = marshal.dumps(list(map(function, chunk)))
                    pipe.writelines([len(results).to_bytes(8, "big"), results])
                    pipe.flush()
        finally:
            os._exit(0)
    os.close(writer)
    stack.callback(os.waitpid, pid, 0)
    return stack.enter_context(open(reader, "rb"))


def _receive(pipe: IO[bytes] | None) -> Any:
    if pipe is None:
        return None
    size = int.from_bytes(pipe.read(8), "big")
    data = pipe.read(size)
    return marshal.loads(data) if data and len(data) == size else None
