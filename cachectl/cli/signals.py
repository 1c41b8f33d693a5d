"""Ending on SIGTERM and SIGHUP as on Ctrl-C, so that temporary files are removed first."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cleaning_up_before_termination() -> Iterator[None]:
    """The process still dies of the signal, so whoever sent it sees the usual status."""
    owner, received = os.getpid(), list[int]()

    def stop(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a forked worker must not remove what its parent uses
            _die_of(number)
        elif not received:  # `timeout` and shells send two, and the second would cut the clean-up short
            received.append(number)
            raise KeyboardInterrupt

    # An ignored signal stays ignored, as under `nohup`.
    handled = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    try:
        for each in handled:
            signal.signal(each, stop)
        yield
    finally:
        if received:
            _die_of(received[0])
        for each in handled:
            signal.signal(each, signal.SIG_DFL)


def _die_of(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # the first process of a container does not die of its own signal
