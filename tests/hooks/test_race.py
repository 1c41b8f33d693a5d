"""The rule that picks a winner, on invented timings."""

import itertools
import random
from collections import Counter

import pytest

from cachectl.hooks.timing import race as rules
from cachectl.hooks.timing.race import race

TRIALS = 300
NOISES = {
    "scatter and outliers": lambda draw, n: draw.uniform(1, 1.06) * (2.5 if draw.random() < 0.15 else 1),
    "huge outliers": lambda draw, n: draw.uniform(1, 1.03) * (20 if draw.random() < 0.15 else 1),
    "symmetric": lambda draw, n: draw.gauss(1, 0.02),
    "a GPU that slows down": lambda draw, n: draw.uniform(1, 1.02) * (1 + n / 300),
    "a burst at the start": lambda draw, n: draw.uniform(1, 1.02) * (3 if n < 6 else 1),
}


def run(true_times, incumbent, noise=lambda draw, n: 1, seed=0):
    draw, clock, timed = random.Random(seed), itertools.count(), Counter()

    def time_once(candidate):
        timed[candidate] += 1
        return true_times[candidate] * noise(draw, next(clock))

    first_round = {candidate: time_once(candidate) for candidate in range(len(true_times))}
    return race(first_round, time_once, incumbent, 0.03), timed


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_noise_rarely_changes_a_winner_among_equals(noise):
    changes = sum(run([1.0] * 4, 0, noise, seed)[0].winner != 0 for seed in range(TRIALS))
    assert changes <= TRIALS / 50


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_a_winner_that_is_a_tenth_slower_is_replaced(noise):
    assert {run([1.1, 1.1, 1.0, 2.0], 0, noise, seed)[0].winner for seed in range(TRIALS)} == {2}


def test_hopeless_candidates_leave_early_but_the_incumbent_is_timed_to_the_end():
    result, timed = run([3.0, 1.0, 1.05, 2.0], incumbent=0)
    assert result == (1, {0: 3.0, 1: 1.0, 2: 1.05, 3: 2.0})
    assert [timed[candidate] for candidate in range(4)] == [rules.ROUNDS] * 3 + [rules.ROUNDS_BEFORE_DROPPING]


def test_without_an_incumbent_the_fastest_wins_by_any_margin():
    assert run([1.01, 1.0], incumbent=None)[0].winner == 1
    assert run([1.01, 1.0], incumbent=0)[0].winner == 0


def test_a_rival_that_is_ahead_in_only_some_rounds_does_not_win():
    rival = itertools.cycle([0.8, 1.05, 1.05])
    assert race({0: 1.0, 1: 1.05}, lambda candidate: next(rival) if candidate else 1.0, 0, 0.03).winner == 0


def test_a_candidate_that_starts_failing_loses():
    assert race({0: 1.0, 1: 1.05}, lambda candidate: 1.05 if candidate else None, 0, 0.03).winner == 1
