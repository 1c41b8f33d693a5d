"""Private directories inside a cache, where new entries wait to be renamed into place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cachectl.cache import Cache
from cachectl.filesystem import delete, list_directory, make_directories, shared_access, unique_name

_LOCK = ".lock"


def _owner_lock(directory: str) -> Any:
    from filelock import FileLock

    return FileLock(
        directory + _LOCK, timeout=0, mode=(shared_access(os.path.dirname(directory)) or 0o644) & 0o666
    )


@contextmanager
def staging_directory(cache: Cache) -> Iterator[str]:
    """Yield a new staging directory.

    It is locked while in use, so that other processes can tell a running import from a killed one.
    """
    directory = cache.shared("staging", unique_name())
    with ExitStack() as stack:
        created = make_directories(os.path.dirname(directory))
        stack.callback(_remove_unused, created)
        stack.callback(_discard, directory + _LOCK)
        # Without a lock, only `prune --leftovers` cleans up after a kill.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(_owner_lock(directory).acquire())
        stack.callback(_discard, directory)
        make_directories(directory)
        yield directory


def _remove_unused(created: list[str]) -> None:
    """Remove the empty directories that staging created, so that refused input does not create a cache."""
    with suppress(OSError):
        for directory in reversed(created):
            os.rmdir(directory)


def _discard(path: str) -> None:
    with suppress(OSError):
        delete(path)


def contents(cache: Cache) -> list[str]:
    """Everything in the staging area, whether or not its owner still runs."""
    try:
        return [child.path for child in list_directory(cache.shared("staging"))]
    except OSError:
        return []


def in_use(path: str) -> bool | None:
    """Whether the owner of a staging directory or its lock file still runs; None if that cannot be told."""
    directory = path.removesuffix(_LOCK)
    if not os.path.exists(directory + _LOCK):
        return None
    from filelock import Timeout

    try:
        with _owner_lock(directory):
            return False
    except Timeout:
        return True
    except (OSError, NotImplementedError):
        return None


def sweep(cache: Cache) -> None:
    """Delete what killed commands had staged."""
    for path in contents(cache):
        if not path.endswith(_LOCK) and in_use(path) is False:
            _discard(path)
            _discard(path + _LOCK)
