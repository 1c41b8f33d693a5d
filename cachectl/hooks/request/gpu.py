"""The GPU that a process works on, and the lock that reserves it for timing."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from cachectl.hooks.request.locking import holding_lock
from cachectl.hooks.session import session
from cachectl.machine import nvidia_smi
from cachectl.machine.gpus import Gpu

_SECONDS_PER_LOOK = 10  # its answer is reused, because nvidia-smi can take longer than a tuning


def describe(interface: Any) -> Gpu | None:
    """The current device of `torch.cuda`, or of another vendor's module like it."""
    with suppress(Exception):
        device = interface.current_device()
        found = interface.get_device_properties(device)
        arch = f"sm_{found.major}{found.minor}" if hasattr(found, "major") else None
        amd = str(getattr(found, "gcnArchName", "")).partition(":")[0]
        uuid = str(getattr(found, "uuid", f"{os.environ.get('CUDA_VISIBLE_DEVICES')} {device}"))
        sm_count = getattr(found, "multi_processor_count", None)
        return Gpu(found.name, amd if amd.startswith("gfx") else arch, sm_count, uuid)
    return None


@contextmanager
def exclusive(gpu: Gpu | None) -> Iterator[bool]:
    """Hold the GPU's lock, which all caches and users of this host share. Yields whether the GPU is quiet."""
    directory = os.path.join(tempfile.gettempdir(), "cachectl-gpus")
    with suppress(OSError):
        os.mkdir(directory)
        os.chmod(directory, 0o777)
    with holding_lock(directory, f"gpu {gpu and gpu.uuid}", gpu.name if gpu else "the GPU") as alone:
        others = _other_processes(gpu, int(time.monotonic() / _SECONDS_PER_LOOK)) if gpu else 0
        if gpu and others:
            session.warn(
                "busy GPU",
                f"{others} other process(es) use {gpu.name}, so timings stay marked as contended; "
                "stop them and validate again",
            )
        yield alone and not others


@lru_cache(maxsize=1)
def _other_processes(gpu: Gpu, period: int) -> int:
    """Counted, not compared by pid: in a container nvidia-smi shows the host's pids."""
    return max(0, nvidia_smi.process_count(gpu.uuid) - 1)
