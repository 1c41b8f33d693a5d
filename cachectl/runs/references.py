"""Naming a run as a state: `run:ID`, `run:last`, and `run:last~1` for the one before it."""

from __future__ import annotations

import re

from cachectl.errors import NoMatch, UsageError
from cachectl.runs.logs import logged_runs, resolve_run
from cachectl.units import count

PREFIX = "run:"


def run_named(store: str, reference: str, ignoring: str | None = None) -> str:
    """The run's id. `last` does not count the run `ignoring`."""
    name = reference.removeprefix(PREFIX)
    if not name:
        raise UsageError(f"name a run after {PREFIX}, as in {PREFIX}last")
    relative = re.fullmatch(r"last(?:~([0-9]{1,9}))?", name)
    if not relative:
        return resolve_run(store, name)
    runs, back = [run.id for run in logged_runs(store) if run.id != ignoring], int(relative[1] or 0)
    if back >= len(runs):
        advice = "start one with `cachectl run -- CMD`"
        raise NoMatch(f"there is no {reference}: {store} has the logs of {count(len(runs), 'run')}; {advice}")
    return runs[back]
