"""The GPUs that a cache is meant for: those of this machine, or those that the user describes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.errors import UsageError
from cachectl.machine import gpus
from cachectl.machine.arch import parse_arch

_Names = str | Sequence[str]


@dataclass(frozen=True)
class Target:
    """The GPUs to seed for. With neither `archs` nor `gpus`, those of this machine."""

    archs: Sequence[str] = ()
    gpus: Sequence[str] = ()
    sm_count: int | None = None
    accepted_gpus: Sequence[str] = ()  # other models whose tunings will do

    @classmethod
    def described(cls, archs: _Names, models: _Names, sm_count: int | None, accepted: _Names) -> Target:
        archs, models, accepted = (
            [given] if isinstance(given, str) else given for given in (archs, models, accepted)
        )
        if not all(re.search(r"[A-Za-z0-9]", name) for name in (*models, *accepted)):
            raise UsageError('the name of a GPU is empty; write it like "NVIDIA H200"')
        return cls([parse_arch(arch) for arch in archs], models, sm_count, accepted)

    def or_this_machine(self) -> Target:
        found = [] if self.archs or self.gpus else gpus.detect()
        if not found:
            return self
        archs = [gpu.arch for gpu in found if gpu.arch] if all(gpu.arch for gpu in found) else []
        return Target(sorted(set(archs)), [gpu.name for gpu in found], self.sm_count, self.accepted_gpus)
