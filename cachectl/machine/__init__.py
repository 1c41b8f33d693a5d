"""What this machine has: GPUs, memory, shared libraries and mounts."""

from __future__ import annotations

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    arch: str | None
    sm_count: int | None = None
    uuid: str = ""

    def is_called(self, name: str | None) -> bool:
        """Whether this is the GPU's name. FlagGems' file names use underscores for spaces."""
        return name is not None and name.replace("_", " ") == self.name.replace("_", " ")
