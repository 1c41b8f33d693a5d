"""Turning a STATE or SOURCE argument into states."""

from __future__ import annotations

import os
from contextlib import ExitStack

from cachectl.errors import NoMatch
from cachectl.sources.local import find_states
from cachectl.store import snapshots
from cachectl.store.history import History
from cachectl.store.live import Live
from cachectl.store.state import Combined, State


def open_state(spec: str | os.PathLike[str], live: Live, stack: ExitStack) -> State:
    """`live`, a snapshot's name, or a path. It can be read for as long as `stack` lasts."""
    if spec == "live":
        return live
    text, history = os.fspath(spec), History(live.locations)
    if isinstance(spec, str) and "/" not in text:
        try:
            return history.state(snapshots.find(history, text))
        except NoMatch as error:
            if not os.path.exists(text):
                raise NoMatch(f"{text} does not exist as a file, and {error}") from None
    states = find_states(text, stack, live.notify)
    return states[0] if len(states) == 1 else Combined(states, text)
