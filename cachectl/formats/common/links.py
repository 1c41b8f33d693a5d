"""Which symbolic links in a cache may be read through.

A framework follows them all. But what cachectl reads ends up in bundles and other caches, so a link that
somebody else planted must not lead it to a private file.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cachectl.cache import Cache
from cachectl.formats.common.binaries import BINARY_SUFFIXES

# What only a compiler writes. Under any other suffix, such as `.json`, a file may hold somebody's secrets.
_COMPILED_SUFFIXES = (*BINARY_SUFFIXES, ".ptx", ".ttir", ".ttgir", ".llir", ".amdgcn")


class LinkRules(NamedTuple):
    cache: Cache
    is_key: Callable[[str], object]  # whether an entry may lie at this path, relative to the cache

    def file_target(self, link: str) -> str | None:
        """The real path behind a link to a file, if it may be read. The file may be gone."""
        target = os.path.realpath(link)
        key = self._key_of(target)
        if self.is_key(key) or self.is_key(os.path.dirname(key)):
            return target
        directory, suffix = os.path.dirname(target), os.path.splitext(link)[1]
        is_cache_file = suffix in _COMPILED_SUFFIXES or self.is_key(os.path.basename(directory))
        # Without its directory, the target may be on a volume that is not mounted here.
        if is_cache_file and suffix == os.path.splitext(target)[1] and os.path.isdir(directory):
            return target if self._may_leave_cache(link, target) else None
        return None

    def directory_target(self, link: str) -> str | None:
        """The real path behind an entry that is a link, if it may be read."""
        target = os.path.realpath(link)
        is_elsewhere = self._key_of(target).startswith("../") and os.path.isdir(target)
        return target if is_elsewhere and self._may_leave_cache(link, target) else None

    def _key_of(self, target: str) -> str:
        return os.path.relpath(target, os.path.realpath(self.cache.path))

    def _may_leave_cache(self, link: str, target: str) -> bool:
        """Only this user can have put the link there, and its target is no more private than its place."""
        if self.cache.is_input or os.lstat(link).st_uid != os.geteuid():
            return False
        directory = os.path.dirname(link)
        with suppress(FileNotFoundError):
            if os.stat(directory).st_mode & ~os.stat(target).st_mode & stat.S_IROTH:
                return False
        while _is_closed_to_others(directory):
            if len(directory) < len(self.cache.path) or directory == "/":
                return True
            directory = os.path.dirname(directory)
        return False


def _is_closed_to_others(directory: str) -> bool:
    """Whether no other user can replace or move what this user has in it."""
    status = os.stat(directory)
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
    return status.st_uid in (0, os.geteuid()) and not is_shared
