"""Planning the removal of a kernel from every layer that could bring it back."""

from __future__ import annotations

from collections.abc import Sequence

from cachectl.entry import CURATED_KINDS, TUNING_KINDS, Entry
from cachectl.select import Selector
from cachectl.store.live import Live
from cachectl.store.plan import Plan
from cachectl.units import count


def related(chosen: Sequence[Entry], entries: Sequence[Entry]) -> list[Entry]:
    """The other layers of the chosen entries: those of another kind that share a link with one."""
    kinds: dict[str, set[str]] = {}
    for entry in chosen:
        for link in entry.links:
            kinds.setdefault(link, set()).add(entry.kind)
    ids, links = {entry.id for entry in chosen}, kinds.keys()
    return [
        entry
        for entry in entries
        if not links.isdisjoint(entry.links)
        and entry.id not in ids
        and any(kinds.get(link, set()) - {entry.kind} for link in entry.links)
    ]


def plan_invalidate(live: Live, matched: list[Entry], selector: Selector, only_tuning: bool) -> Plan:
    plan = Plan("invalidate", f"{selector} --only tuning" if only_tuning else str(selector))
    curated = [entry for entry in matched if entry.kind in CURATED_KINDS - selector.kinds]
    matched = [entry for entry in matched if entry.kind not in CURATED_KINDS - selector.kinds]
    # What matched goes last, so that after a kill the same selector still finds the rest.
    layers = related(matched, live.entries()) + matched
    layers = [entry for entry in layers if not only_tuning or entry.kind in TUNING_KINDS]
    plan.remove = [entry for entry in layers if live.cache_of(entry).writable]
    for kind in sorted({entry.kind for entry in curated}):
        number = sum(entry.kind == kind for entry in curated)
        plan.notes.append(f"left {count(number, f'matching {kind} entry')}; add --kind {kind} to remove them")
    ids = {entry.id for entry in layers}
    for cache in live.locations.caches:
        if not cache.writable and (copies := [e.path for e in live.scan(cache).entries if e.id in ids]):
            plan.notes.append(
                f"{count(len(copies), 'copy')} in the later root {cache.path} will still be served: "
                + ", ".join(copies[:3])
                + (", ..." if len(copies) > 3 else "")
            )
    if plan.remove:
        plan.notes.append("running processes keep what they have already loaded")
    return plan


def covers_several_kernels(plan: Plan, selector: Selector) -> bool:
    """Whether one name stands for different kernels, as tilelang's `main` does."""
    for name in selector.names:
        named = [e for e in plan.remove if e.name == name and e.function != name and e.family == "tilelang"]
        if len({entry.function or entry.signature for entry in named} - {None}) > 1:
            return True
    return False
