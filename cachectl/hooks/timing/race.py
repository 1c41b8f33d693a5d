"""Timing candidates against each other until noise cannot pick the winner.

Each round times every running candidate once, so a GPU that warms up or throttles affects them all alike.
"""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

ROUNDS = 15
# Even if one timing in five is an outlier, four in a row happen only once in 600 races.
ROUNDS_BEFORE_DROPPING = 4
PLAUSIBLE = 1.1  # a candidate stays while its best timing is within this factor of the leader's latency
# Slow kernels get fewer rounds. Each of their timings is long enough to be steady.
FEWEST_ROUNDS, ENOUGH_SECONDS = 7, 10


class Result(NamedTuple):
    winner: int
    latencies: dict[int, float]


def race(
    first_round: Mapping[int, float],
    time_once: Callable[[int], float | None],
    incumbent: int | None,
    noise: float,
) -> Result:
    """Candidates are numbers. The incumbent wins unless the fastest beats it by more than `noise`."""
    timings = {candidate: [timing] for candidate, timing in first_round.items()}
    running, deadline = list(timings), time.monotonic() + ENOUGH_SECONDS
    for done in range(1, ROUNDS):
        if done >= ROUNDS_BEFORE_DROPPING:
            limit = PLAUSIBLE * min(latency(timings[each]) for each in running)
            running = [each for each in running if each == incumbent or min(timings[each]) <= limit]
            if len(running) == 1 or (done >= FEWEST_ROUNDS and time.monotonic() > deadline):
                break
        # A new order each round, so that no candidate always follows the one that heats the GPU most.
        for candidate in random.Random(done).sample(running, len(running)):
            timing = time_once(candidate)
            timings[candidate].append(math.inf if timing is None else timing)

    latencies = {candidate: latency(own) for candidate, own in timings.items()}
    fastest = min(running, key=latencies.__getitem__)
    if incumbent is None or _beats(timings[fastest], timings[incumbent], noise):
        return Result(fastest, latencies)
    return Result(incumbent, latencies)


def alone(first: float, time_once: Callable[[], float | None]) -> float:
    """The latency of a candidate without rivals, from as many timings as the finalists of a race get."""
    timings, deadline = [first], time.monotonic() + ENOUGH_SECONDS
    while len(timings) < (FEWEST_ROUNDS if time.monotonic() > deadline else ROUNDS):
        timing = time_once()
        timings.append(math.inf if timing is None else timing)
    return latency(timings)


def latency(timings: list[float]) -> float:
    """The lower quartile. Disturbances add time, and unlike the minimum it also ignores a lucky timing."""
    return sorted(timings)[len(timings) // 4]


def _beats(rival: list[float], incumbent: list[float], noise: float) -> bool:
    """The rival must be ahead by the margin overall, and also in most single rounds."""
    ahead = [ours * (1 + noise) < theirs for ours, theirs in zip(rival, incumbent, strict=True)]
    return latency(rival) * (1 + noise) < latency(incumbent) and statistics.fmean(ahead) > 0.5
