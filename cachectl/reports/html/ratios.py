"""Charts of latency ratios. The scale is logarithmic, so twice as slow and twice as fast look equally far."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_REACHES = (1.25, 1.5, 2, 3, 4, 8, 16)
_BINS = 41  # odd, so that one bin is centred on no change


class RatioScale(NamedTuple):
    reach: float  # the ratio at the right edge. Ratios beyond it are drawn at the edge

    @classmethod
    def covering(cls, ratios: Sequence[float]) -> RatioScale:
        furthest = max((max(ratio, 1 / ratio) for ratio in ratios if ratio > 0), default=1)
        return cls(next((reach for reach in _REACHES if reach >= furthest), _REACHES[-1]))

    def position(self, ratio: float) -> float:
        """From 0 at the left edge to 1 at the right."""
        return 0.5 + math.log(min(max(ratio, 1 / self.reach), self.reach), self.reach) / 2


class Bin(NamedTuple):
    """One bar of a histogram, in shares of the chart's size."""

    left: float
    width: float
    bottom: float
    height: float
    speed: str  # slower, faster or steady
    entries: int


def histogram(scale: RatioScale, ratios: dict[str, list[float]]) -> list[Bin]:
    """`ratios` are by speed. The speeds that share a bin are stacked."""
    counts = Counter(
        (min(int(scale.position(ratio) * _BINS), _BINS - 1), speed)
        for speed, own in ratios.items()
        for ratio in own
    )
    totals = Counter(number for number, _ in counts.elements())
    tallest, stacked, bins = max(totals.values(), default=1), dict.fromkeys(totals, 0.0), []
    for (number, speed), entries in counts.items():
        height = max(0.9 * entries / tallest, 0.03)  # a lone outlier must stay visible
        bins.append(Bin(number / _BINS, 0.9 / _BINS, stacked[number], height, speed, entries))
        stacked[number] += height
    return bins
