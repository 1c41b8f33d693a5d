"""Handling SIGTERM and SIGHUP like Ctrl-C, so that temporary files are removed before the process exits."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cleaning_up_before_termination() -> Iterator[None]:
    """After the clean-up the process still dies of the signal, so the sender sees the usual exit status."""
    owner, received = os.getpid(), list[int]()

    def stop(number: int, frame: object) -> None:
        if os.getpid() != owner:  # a forked worker must not remove what its parent uses
            _die_of(number)
        elif not received:  # `timeout` and shells send two signals; the second would cut the clean-up short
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
    os._exit(128 + number)  # PID 1 of a container is not killed by its own signal
