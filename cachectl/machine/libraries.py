"""Which shared libraries a Python process on this machine could find."""

from __future__ import annotations

import glob
import mmap
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from cachectl.machine.elf import Needs

# Driver libraries are mounted when a container starts, so their absence during an image build means nothing.
_DRIVER_LIBRARIES = ("libcuda.so", "libnvidia-", "libamdhip64.so", "libhsa-runtime", "libascend_hal.so")
# Wheels bring their own libraries, and load them before any kernel.
_IN_PACKAGES = ("*/lib", "*.libs", "nvidia/*/lib")


class Libraries:
    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], str | None] = {}

    def missing(self, needs: Needs) -> str | None:
        """The first library or symbol version that this machine lacks.

        None if there is none, or if unknown.
        """
        for library, versions in needs.libraries.items():
            question = (library, *versions, "", *needs.directories)
            if question not in self._answers:
                self._answers[question] = self._missing(library, versions, needs.directories)
            if self._answers[question]:
                return self._answers[question]
        return None

    def _missing(self, library: str, versions: list[str], own_directories: list[str]) -> str | None:
        if library.startswith(_DRIVER_LIBRARIES) or not self._system_directories:
            return None
        paths = (os.path.join(d, library) for d in (*own_directories, *self._directories))
        lacking = library
        for contents in _contents(paths):
            absent = [version for version in versions if contents.find(f"{version}\0".encode()) < 0]
            if not absent:
                return None
            lacking = f"{library} with {absent[0]}"
        return lacking

    @cached_property
    def _directories(self) -> list[str]:
        named = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        prefixes = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
        packages = [
            directory
            for site in filter(os.path.isabs, sys.path)
            for pattern in _IN_PACKAGES
            for directory in glob.glob(os.path.join(glob.escape(site), pattern))
        ]
        return list(filter(None, [*named, *self._system_directories, *prefixes, *packages]))

    @cached_property
    def _system_directories(self) -> list[str]:
        ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
        try:
            listing = subprocess.run([ldconfig, "-p"], capture_output=True, timeout=10, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return []
        paths = (line.partition(" => ")[2] for line in os.fsdecode(listing).splitlines())
        return sorted({os.path.dirname(path) for path in paths if path})


def _contents(paths: Iterator[str]) -> Iterator[mmap.mmap]:
    for path in filter(os.path.isfile, paths):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
