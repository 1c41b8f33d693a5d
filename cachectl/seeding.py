"""`seed`: an import that finds its own inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from cachectl.entry import Entry
from cachectl.errors import NoMatch
from cachectl.sources.local import find_states
from cachectl.store.live import Live
from cachectl.store.merge import plan_merge
from cachectl.store.plan import Plan
from cachectl.store.state import State


def plan_seed(
    live: Live,
    sources: Sequence[str],
    choose: Callable[[list[Entry]], list[Entry]],
    on_conflict: str,
    stack: ExitStack,
    *,
    optional: bool = False,
) -> Plan:
    plan = Plan("seed", " ".join(sources))
    states: list[State] = []
    for source in sources:
        found = find_states(source, stack, live.notify) if os.path.exists(source) else []
        if not found:
            cause = "holds no bundle or cache" if os.path.exists(source) else "does not exist"
            if not optional:
                raise NoMatch(f"{source} {cause}; with --optional a job goes on cold")
            plan.notes.append(f"{source} {cause}; going on cold")
        states += found
    return plan_merge(live, [(state, choose(state.entries())) for state in states], plan, on_conflict)
