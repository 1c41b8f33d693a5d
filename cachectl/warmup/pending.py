"""What the parallel phase leaves for the serial one: failed tests, and tunings that were not timed in quiet."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from cachectl.runs.events import Event

VARIABLE = "CACHECTL_WARMUP_PENDING"  # names a file that lists the tests to run again


def pending_tests(events: Iterable[Event]) -> set[str]:
    """The tests' ids. The empty id stands for a tuning outside any test."""
    return {event.get("test", "") for event in events if event["event"] == "pending"}


def select(tests: set[str], path: str) -> dict[str, str]:
    """The environment variable that makes pytest run only these tests."""
    if "" in tests:
        return {}
    Path(path).write_text(json.dumps(sorted(tests)))
    return {VARIABLE: path}


def selection() -> Callable[[str], bool] | None:
    """In pytest: whether a test, given by its id, is to be run again. None if all are."""
    if not (path := os.environ.pop(VARIABLE, None)):
        return None
    tests = json.loads(Path(path).read_text())
    wanted = {*tests, *(test.rpartition("@")[0] for test in tests)}  # xdist adds a group's name to an id
    return wanted.__contains__
