"""The setting `max-size`, to which `cachectl run` prunes the caches afterwards."""

from __future__ import annotations

from collections.abc import Collection

from cachectl.entry import Entry
from cachectl.formats import CURATED_KINDS
from cachectl.operations import prune
from cachectl.select import Selector
from cachectl.store.live import Live
from cachectl.store.plan import Plan
from cachectl.units import format_size


def plan_size_limit(live: Live, max_size: int, needed: Collection[str], started: float) -> Plan:
    """Spares what the run needed, and all that it or any other job has built or used since it `started`."""

    def is_spared(entry: Entry) -> bool:
        return entry.id in needed or max(entry.last_used or 0, entry.created or 0) >= started

    plan = Plan("prune", f"--max-size {max_size}, after a run", keeps_copy=False)
    entries = [entry for entry in live.own_entries() if entry.files and entry.kind not in CURATED_KINDS]
    if sum(entry.size for entry in entries) <= max_size:
        return plan
    spared = sum(entry.size for entry in entries if is_spared(entry))
    request = prune.PruneRequest(Selector(), max(0, max_size - spared))
    prune.plan_entries(
        plan, request, [entry for entry in entries if not is_spared(entry)], live.own_entries()
    )
    if spared > max_size:
        plan.notes.append(f"this run alone used {format_size(spared)}, more than max-size; all of that stays")
    return plan
