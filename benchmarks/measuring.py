"""Timing whole processes, and printing Markdown tables."""

from __future__ import annotations

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

CACHECTL = shlex.quote(str(Path(sys.executable).with_name("cachectl")))
PYTHON = shlex.quote(sys.executable)
SETTLE_SECONDS = 2.1  # the index and snapshots trust nothing younger
_SAMPLE_SECONDS = 0.2


class Usage(NamedTuple):
    seconds: float
    largest_mb: int  # the peak of the largest process, as `time -v` reports it
    together_mb: int  # the peak of all processes, with shared pages counted once; 0 unless sampled


class Row(NamedTuple):
    seconds: float
    baseline: float
    megabytes: int
    runs: int


def run(command: str, sample_memory: bool = False) -> Usage:
    """Sampling slows the command down, so it is for runs that are not timed."""
    started, together = time.perf_counter(), 0
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL, stderr=errors)
        while not (ended := os.wait4(child.pid, os.WNOHANG if sample_memory else 0))[0]:
            together = max(together, _proportional_kb(child.pid))
            time.sleep(_SAMPLE_SECONDS)
        _, status, usage = ended
        if status:
            errors.seek(0)
            sys.exit(f"{command} failed: {errors.read().decode()}")
    return Usage(time.perf_counter() - started, usage.ru_maxrss * 1024 // 10**6, together * 1024 // 10**6)


def _proportional_kb(pid: int | str) -> int:
    with suppress(OSError, IndexError):  # it has just ended
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0])
        return own + sum(map(_proportional_kb, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def compare(arguments: str, baseline: str, runs: int, before: Callable[[], object] = lambda: None) -> Row:
    """The two take turns, each after `before`. `{run}` in the arguments is the number of the turn."""
    ours, theirs = [], []
    for number in range(runs):
        before()
        theirs.append(run(baseline).seconds)
        before()
        ours.append(run(f"{CACHECTL} {arguments.format(run=number)}"))
    seconds, megabytes, _ = zip(*ours, strict=True)
    row = Row(statistics.median(seconds), statistics.median(theirs), max(megabytes), runs)
    print(f"{arguments}: {row}", file=sys.stderr)
    return row


@contextmanager
def work_directory(kept: Path | None) -> Iterator[Path]:
    """A new directory, which is temporary unless `kept` names it."""
    if kept:
        kept.mkdir(parents=True)
        yield kept.resolve()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch).resolve()


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n## {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def print_timings(title: str, rows: dict[str, Row], smaller: dict[str, Row] | None = None) -> None:
    cells = [
        [
            work + (" (one run)" if row.runs == 1 else ""),
            f"{row.seconds:.2f} s",
            f"{row.baseline:.2f} s",
            f"{row.seconds / row.baseline:.2f}",
            f"{row.megabytes} MB",
            f"{row.seconds / smaller[work].seconds:.1f}" if smaller and work in smaller else "",
        ]
        for work, row in rows.items()
    ]
    print_table(title, ["Work", "cachectl", "Baseline", "Ratio", "Memory", "Growth"], cells)
