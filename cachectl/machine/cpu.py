"""This machine's CPU."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cache

# The flags of x86 and Arm that a compiler may use in ordinary code. The others concern the kernel, or bugs.
_INSTRUCTION_SET = re.compile(
    r"(avx|amx|sse|ssse|fma|bmi|asimd|sve|sme)\w*|f16c|gfni|movbe|popcnt|abm|adx|i8mm|bf16|fphp|atomics"
)


@cache
def instruction_sets() -> frozenset[str]:
    """Empty if they are unknown."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return frozenset(filter(_INSTRUCTION_SET.fullmatch, line.partition(":")[2].split()))
    return frozenset()
