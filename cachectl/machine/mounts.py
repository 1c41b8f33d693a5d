"""Finding the mounted filesystem that contains a path."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from cachectl.filesystem import read_file

_NETWORK_TYPES = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "fuse.")
MOUNT_TABLE = "/proc/self/mounts"


class Mount(NamedTuple):
    point: str
    type: str
    options: tuple[str, ...]

    @property
    def is_network(self) -> bool:
        return self.type.startswith(_NETWORK_TYPES)


def mount_of(path: str) -> Mount | None:
    real, found = os.path.realpath(path) + "/", None
    with suppress(OSError):
        for line in os.fsdecode(read_file(MOUNT_TABLE)).splitlines():
            _, point, kind, options = line.split(" ")[:4]
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
            if real.startswith(point.rstrip("/") + "/") and (not found or len(point) >= len(found.point)):
                found = Mount(point, kind, tuple(options.split(",")))
    return found
