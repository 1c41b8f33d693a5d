"""Temporary directories for downloads, uploads and unpacked archives."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from cachectl.filesystem import unique_name


@contextmanager
def scratch_directory() -> Iterator[str]:
    """Like `tempfile.TemporaryDirectory`, but the removal is finished even if Ctrl-C interrupts it."""
    path = os.path.join(tempfile.gettempdir(), f"cachectl-{unique_name()}")
    os.mkdir(path, 0o700)
    try:
        yield path
    finally:
        try:
            shutil.rmtree(path, ignore_errors=True)
        except KeyboardInterrupt:
            shutil.rmtree(path, ignore_errors=True)
            raise
