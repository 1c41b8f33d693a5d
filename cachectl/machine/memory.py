"""How much memory a process may still take."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A control group's limit, its use, and the statistic of how much of that the kernel can take back.
_VERSION_2 = ("", "memory.max", "memory.current", "inactive_file")
_VERSION_1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_bytes(cgroup: str = "/sys/fs/cgroup", proc: str = "/proc") -> int:
    """The least that the machine, the container or a scheduler's group has left."""
    left = [sys.maxsize, *_left_in_groups(cgroup, proc)]
    with suppress(OSError, IndexError):
        left.append(1024 * _figure("MemAvailable:", Path(proc, "meminfo")))
    return min(left)


def _left_in_groups(cgroup: str, proc: str) -> Iterator[int]:
    for controller, limit, used, reclaimable in (_VERSION_2, _VERSION_1):
        own = Path()
        with suppress(OSError, IndexError):
            own = Path(re.findall(rf"(?m)^\d+:{controller}:/(.*)", Path(proc, "self/cgroup").read_text())[0])
        for group in (Path(cgroup, controller, each) for each in (own, *own.parents)):
            with suppress(OSError, ValueError, IndexError):  # no such group, or a limit of "max"
                free = int((group / limit).read_text()) - int((group / used).read_text())
                yield free + _figure(reclaimable, group / "memory.stat")


def _figure(name: str, file: Path) -> int:
    return int(re.findall(rf"(?m)^{name} +(\d+)", file.read_text())[0])
