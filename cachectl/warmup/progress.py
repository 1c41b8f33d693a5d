"""A warm-up's progress: its tests, which pytest counts, its compiles, and what is left for the serial phase."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cachectl.runs import logs
from cachectl.runs.events import Event

PROGRESS = "CACHECTL_WARMUP_PROGRESS"
PENDING = "CACHECTL_WARMUP_PENDING"  # names a file that lists the tests to run again
BASELINES = "CACHECTL_WARMUP_BASELINES"  # if it is set, no baseline is skipped
SKIPPED_BASELINE = "skipped baseline"  # an event


class Tests(NamedTuple):
    total: int
    done: int
    failed: int  # files that could not be collected count too


def publish(path: str, tests: Tests) -> None:
    with suppress(OSError):  # a full disk must not fail the tests just for a progress bar
        Path(f"{path}.new").write_text(json.dumps(tests))
        os.replace(f"{path}.new", path)


def read(path: str) -> Tests | None:
    try:
        return Tests(*json.loads(Path(path).read_text()))
    except FileNotFoundError:
        return None


class LogCounter:
    """Counts a run's events by name, reading only what was logged since the last call."""

    def __init__(self, store: str, run: str) -> None:
        self._store, self._run = store, run
        self._offsets: dict[str, int] = {}
        self._events: Counter[str] = Counter()

    def events(self) -> Counter[str]:
        for path in logs.log_files(self._store, self._run):
            with suppress(OSError), open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                *lines, unfinished = file.read().split(b"\n")
                self._offsets[path] = file.tell() - len(unfinished)
                for line in lines:
                    with suppress(ValueError, LookupError):  # cut short by a full disk
                        self._events[json.loads(line)["event"]] += 1
        return self._events.copy()


def pending_tests(events: Iterable[Event]) -> set[str]:
    """Those that failed, or tuned on a busy GPU. The empty id stands for a tuning outside any test."""
    return {event.get("test", "") for event in events if event["event"] == "pending"}


def select_tests(tests: set[str], path: str) -> dict[str, str]:
    """The environment variable that makes pytest run only these tests."""
    if "" in tests:
        return {}
    Path(path).write_text(json.dumps(sorted(tests)))
    return {PENDING: path}


def selected_tests() -> Callable[[str], bool] | None:
    """In pytest: whether a test, given by its id, is to be run again. None if all are."""
    if not (path := os.environ.pop(PENDING, None)):
        return None
    tests = json.loads(Path(path).read_text())
    wanted = {*tests, *(test.rpartition("@")[0] for test in tests)}  # xdist adds a group's name to an id
    return wanted.__contains__
