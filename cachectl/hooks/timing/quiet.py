"""Reserving a GPU for timing, and finding out whether anything else uses it."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachectl.hooks.request.context import context, within
from cachectl.hooks.request.gpu import reserved_bytes
from cachectl.hooks.request.locking import holding_lock
from cachectl.hooks.timing import turns
from cachectl.machine import nvidia_smi
from cachectl.machine.gpus import Gpu
from cachectl.units import format_size

_SECONDS_PER_LOOK = 10  # an answer is reused for so long, because getting one can take longer than a tuning
_SETTLING_SECONDS = 2.5  # utilisation is an average over up to a second, so our own kernels linger in it
_IDLE_PERCENT = 1
_CONTEXT_BYTES = 1536 << 20  # the most that a process is assumed to hold outside torch's allocator
_DRIVER_BYTES = 768 << 20  # in use on an empty card, with some drivers


class Activity(NamedTuple):
    is_quiet: bool | None  # None: unknown
    cause: str = ""  # why it is not known to be quiet


_latest: dict[str, tuple[float, Activity]] = {}


@contextmanager
def reserved(gpu: Gpu | None) -> Iterator[Activity]:
    """Pause the other workers, and hold the GPU's lock, which all caches and users of this host share."""
    name = gpu.name if gpu else "the GPU"
    if context.gpu_activity:  # a tuning inside the timing of another, such as in its reference program
        yield context.gpu_activity
        return
    directory = os.path.join(tempfile.gettempdir(), "cachectl-gpus")
    with suppress(OSError):
        os.mkdir(directory)
        os.chmod(directory, 0o777)
    with turns.alone() as is_alone, holding_lock(directory, f"gpu {gpu and gpu.uuid}", name) as is_locked:
        found = activity(gpu) if is_alone and is_locked else Activity(False, f"another process uses {name}")
        with within(gpu_activity=found):
            yield found


def activity(gpu: Gpu | None) -> Activity:
    """What other programs do on the GPU. This process and its fellow workers must be launching nothing."""
    if gpu is None:
        return Activity(None, "the GPU cannot be identified")
    if gpu.uuid not in _latest or time.monotonic() > _latest[gpu.uuid][0] + _SECONDS_PER_LOOK:
        found = _look(gpu)
        _latest[gpu.uuid] = time.monotonic(), found
    return _latest[gpu.uuid][1]


def _look(gpu: Gpu) -> Activity:
    """Processes are counted, not compared by pid: in a container nvidia-smi shows the host's pids, or none."""
    ours = [reserved_bytes(), *turns.memory_of_neighbours(gpu.uuid)]
    listed = nvidia_smi.memory_of_processes(gpu.uuid)
    if len(listed) > len(ours):
        return Activity(False, f"{len(listed) - len(ours)} other process(es) use {gpu.name}")
    load = _settled_load(gpu)
    if load.percent is not None and load.percent > _IDLE_PERCENT:
        return Activity(False, f"another process keeps {gpu.name} {load.percent}% busy")
    if load.used_bytes is not None:
        is_itemised = len(listed) == len(ours) and all(listed)
        explained = sum(listed) + _DRIVER_BYTES if is_itemised else sum(ours) + len(ours) * _CONTEXT_BYTES
        if load.used_bytes > explained:
            size = format_size(load.used_bytes - explained)
            return Activity(False, f"another process holds at least {size} of {gpu.name}")
    if None in load:
        return Activity(None, f"nvidia-smi does not say how busy {gpu.name} is")
    return Activity(True)


def _settled_load(gpu: Gpu) -> nvidia_smi.Load:
    with suppress(Exception):
        sys.modules["torch"].cuda.synchronize()
    deadline = time.monotonic() + _SETTLING_SECONDS
    while (
        (load := nvidia_smi.load_of(gpu.uuid)).percent or 0
    ) > _IDLE_PERCENT and time.monotonic() < deadline:
        time.sleep(0.05)
    return load
