"""The progress of a warm-up phase: its tests, which pytest counts, and its compiles, which the hooks log."""

from __future__ import annotations

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cachectl.runs import logs

VARIABLE = "CACHECTL_WARMUP_PROGRESS"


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
