"""What this process compiled and timed, and the timings that the stub GPU invents."""

import atexit
import gc
import os
import random
import threading
import time
from collections import Counter
from pathlib import Path

if "PYTEST_CURRENT_TEST" in os.environ:
    # Collecting among torch's objects, while importing and at exit, takes a fifth of a short process's time.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)

BLOCKS = (64, 128, 256)

options = None  # the parsed command line
kernel = None  # the one being run: steps run one after another
compiled, timed, modules = Counter(), Counter(), []
_lock = threading.Lock()  # tilelang compiles on several threads


def before_compile(block):
    if options.stall:
        pause(options.stall, "stalled")
    if block is not None and block == options.broken:
        print(f"BROKEN {kernel}", flush=True)
        raise broken_error()


def broken_error():
    """The one error that every tuner takes for a failed candidate."""
    from triton.runtime.errors import OutOfResources

    return OutOfResources(1 << 20, 1 << 10, "shared memory")


def count_compile():
    with _lock:
        compiled[kernel] += 1


def slowdown(block):
    """Count one measurement, and return the factor on this candidate's time."""
    with _lock:
        timed[kernel] += 1
    if options.stall_timing:
        pause(options.stall_timing, "stalled")
    if options.gpu:
        return 1 if options.fastest in (None, block) else 1000
    return options.latency * (1 if block == (options.fastest or 128) else 1 + options.gap) * noise()


def noise():
    """Timings scatter by 6%, and one in seven is an outlier, as on an idle GPU."""
    if options.noise is None:
        return 1
    draw = random.Random(f"{options.noise} {kernel} {timed[kernel]}")
    return draw.uniform(1, 1.06) * (2.5 if draw.random() < 0.15 else 1)


def pause(directory, label):
    Path(directory, f"{label}-{os.getpid()}").touch()
    deadline = time.monotonic() + 300
    while not Path(directory, "go").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
