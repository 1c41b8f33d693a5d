"""Restoring a snapshot, and placing history's copies in these caches, which `undo` does too."""

from __future__ import annotations

from cachectl.errors import CachectlError
from cachectl.formats import FIRST_RELEASE_KINDS, FORMATS
from cachectl.model.entry import Entry
from cachectl.operations.caches import Caches, Confirm
from cachectl.operations.selecting import Chooser, Selection
from cachectl.store.history import History
from cachectl.store.history.records import Record
from cachectl.store.live import Live
from cachectl.store.plan import Plan, skip_unknown_kinds
from cachectl.util.units import count

NO_COPY = "history lacks its contents"
NO_CACHE = "its cache is not in use here"


def restore(
    caches: Caches,
    name: str,
    select: Selection,
    partial: bool,
    force: bool,
    dry_run: bool,
    confirm: Confirm | None,
) -> Plan:
    chooser, live = caches.chooser(select), caches.live_to_change(dry_run)
    plan = _plan(live, caches.history, caches.history.find_snapshot(name), chooser, partial, force)
    return caches.change(live, plan, dry_run, confirm)


def _plan(
    live: Live, history: History, snapshot: Record, chooser: Chooser, partial: bool, force: bool
) -> Plan:
    state = history.state(snapshot)
    pairs = ((placed(history, entry), entry.copy_id) for entry in state.entries())
    # If two rows map to one key, the row that came from the target file is listed last, so it wins.
    saved = [entry for entry, _ in sorted(pairs, key=lambda pair: pair[0].copy_id == pair[1])]
    present = live.own_entries()
    matches = chooser.among(saved + present)
    chooser.warn_of_unmatched(matches, saved + present)
    chosen = {entry.copy_id for entry in matches}
    wanted = {entry.copy_id: entry for entry in saved if entry.copy_id in chosen}
    # A snapshot has no entries of kinds that its release did not know, so entries of those kinds are not
    # removed.
    covered = FIRST_RELEASE_KINDS if snapshot.kinds is None else snapshot.kinds
    plan = Plan("restore", snapshot.name or "", state, from_history=True)
    for entry in live.with_digests([entry for entry in present if entry.copy_id in chosen], saved):
        target = wanted.pop(entry.copy_id, None)
        if target is None:
            plan.remove += [entry] if entry.cache_name in snapshot.caches and entry.kind in covered else []
        elif target.digest != entry.digest:
            plan.replace.append((entry, target))
    plan.add = list(wanted.values())
    skip_unknown_kinds(state, plan)
    skip_unrestorable(history, plan, partial)

    identity = history.identity()
    foreign = [name for name in snapshot.caches if not identity.covers(snapshot, name)]
    at_risk = [entry for entry in plan.outgoing if entry.cache_name in foreign]
    if at_risk and not force:
        name = at_risk[0].cache_name
        raise CachectlError(
            f"{snapshot.title} is of another cache ({snapshot.caches[name]} on {snapshot.host}), and would remove "
            f"or replace {count(len(at_risk), 'entry')} here; `cachectl import {snapshot.name}` only adds its "
            "entries, and --force restores it all the same"
        )
    if not identity.is_ours(snapshot):
        plan.notes.append(f"{snapshot.name} was taken of caches in other places")
    return plan


def placed(history: History, entry: Entry) -> Entry:
    """The entry under the key that `import` would give it. History finds contents by digest, under any key."""
    if entry.files or entry.cache:  # only rows can move to another file
        return entry
    return FORMATS[entry.family].place(history.locations.cache(entry.family), entry)


def skip_unrestorable(history: History, plan: Plan, partial: bool) -> None:
    """Skip entries whose cache is unavailable, and with `partial`, entries whose contents history has lost.

    Without `partial` those stay in the plan, and make it fail before it changes anything.
    """
    unreachable = {cache.name: cache.unreachable for cache in history.locations.caches}
    reasons = {entry.copy_id: unreachable.get(entry.cache_name, NO_CACHE) for entry in plan.incoming}
    if partial:
        reasons |= {entry.copy_id: NO_COPY for entry in history.packs.lacking(plan.incoming)}
    plan.skipped += [(entry, reason) for entry in plan.incoming if (reason := reasons[entry.copy_id])]
    plan.add = [entry for entry in plan.add if not reasons[entry.copy_id]]
    plan.replace = [(old, new) for old, new in plan.replace if not reasons[new.copy_id]]
