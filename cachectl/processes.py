"""Running the user's command as a shell would."""

from __future__ import annotations

import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from cachectl.errors import CachectlError


def run_to_the_end(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Returns its exit code, or 128 plus the signal that ended it. Signals to us are left to the command."""
    try:
        child = subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        raise CachectlError(f"cannot run {command[0]}: {error.strerror}") from None

    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT:  # the terminal has already sent Ctrl-C to the command too
            child.send_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                stack.callback(signal.signal, number, signal.signal(number, forward))
        code = child.wait()
    return code if code >= 0 else 128 - code
