"""Giving a cache a database of its own, where `cp -al` or a backup has made hard links to the file.

A write would reach every link. But a job that has the file open would not follow to a new one, and SQLite
cannot tell of a job between its transactions. The kernel can: it grants a lease only on a file that
nobody else has open.
"""

from __future__ import annotations

import fcntl
import os
import shlex
import signal
from contextlib import suppress

from cachectl.filesystem import list_directory, replace_with_copy


def stop_sharing(path: str, companions: tuple[str, ...]) -> None:
    """Raises OSError, with the way on, if a file has other links and cannot be replaced safely."""
    path = os.path.realpath(path)
    # The database goes last, so that a kill in between leaves it shared, and all is tried again.
    shared = [file for file in (path + suffix for suffix in (*companions, "")) if _has_other_links(file)]
    if not shared or not os.access(path, os.W_OK):  # then SQLite refuses the write
        return
    if _is_open_here(path):  # closing a second descriptor would drop this process's locks
        raise _refusal(shared[-1])
    with open(path, "rb") as leased:

        def require_lease() -> None:
            if fcntl.fcntl(leased, fcntl.F_GETLEASE) != fcntl.F_WRLCK:  # somebody is waiting to open it
                raise _refusal(shared[-1])

        with suppress(OSError):
            fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal would end this process
            fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        require_lease()
        for file in shared:
            with leased if file == path else open(file, "rb") as source:
                replace_with_copy(file, source, require_lease)


def _has_other_links(path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.stat(path).st_nlink > 1
    return False


def _is_open_here(path: str) -> bool:
    for descriptor in list_directory("/proc/self/fd"):
        with suppress(OSError):
            if os.path.samefile(descriptor.path, path):
                return True
    return False


def _refusal(path: str) -> OSError:
    old, new = shlex.quote(path), shlex.quote(path + ".new")
    return OSError(
        f"{path} has hard links, as after `cp -al`, and may be in use, so changing it would change the other "
        f"copies; stop the jobs that use any of them, and run `cp -p {old} {new} && mv {new} {old}`"
    )
