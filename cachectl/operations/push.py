"""Sending a remote what it lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cachectl.entry import Entry
from cachectl.errors import CachectlError, UsageError
from cachectl.formats import TIMING_KINDS
from cachectl.operations.diff import differences
from cachectl.operations.merge import ALREADY_THERE, POLICIES
from cachectl.remote.remote import Remote, Slot, side, slot
from cachectl.state import Progress, State
from cachectl.store.executor import DAMAGED
from cachectl.store.plan import Plan
from cachectl.units import count

KEPT = "the remote's was kept"


def plan_push(state: State, entries: Sequence[Entry], remote: Remote, on_conflict: str) -> Plan:
    if on_conflict not in POLICIES:
        raise UsageError(f"--on-conflict takes {', '.join(POLICIES)}, not {on_conflict!r}")
    plan = Plan("push", remote.name, state)
    there = {slot(entry): entry for entry in remote.entries()}
    sent: dict[Slot | None, bool] = {}  # for a contested FlagGems winner: whether its timings go too
    copies = {(entry.id, entry.digest) for entry in there.values()}
    for mine in sorted(_compared(state, entries, there), key=lambda entry: entry.kind in TIMING_KINDS):
        theirs = there.get(slot(mine))
        if mine.kind in TIMING_KINDS and mine.state == "ok" and side(mine) in sent:
            reason = None if sent[side(mine)] else KEPT
        elif mine.gpu is None and (mine.id, mine.digest) in copies and theirs is None:
            reason = ALREADY_THERE
        else:
            reason = _reason_to_skip(mine, theirs, on_conflict)
        if side(mine) and mine.kind not in TIMING_KINDS and reason in (None, KEPT):
            sent[side(mine)] = reason is None
        if theirs and mine.state == "ok" and differences(theirs, mine):
            plan.conflicts.append((theirs, mine))
        if reason:
            plan.skipped.append((mine, reason))
        elif theirs:
            plan.replace.append((theirs, mine))
        else:
            plan.add.append(mine)
    if plan.conflicts and on_conflict == "fail":
        raise CachectlError(
            f"{count(len(plan.conflicts), 'conflict')} with {remote.name}, and nothing was sent; "
            "`cachectl diff` shows them, and --on-conflict settles them"
        )
    return plan


def _compared(state: State, entries: Sequence[Entry], there: dict[Slot, Entry]) -> list[Entry]:
    """The entries, with as many of their digests as it takes to compare them with the remote's."""
    ids = {id for id, _ in there}
    read = state.with_digests([entry for entry in entries if entry.id in ids])
    rebuilt = {slot(e): e for e in read if e.files and slot(e) in there and there[slot(e)].digest != e.digest}
    new = [entry for entry in entries if entry.id not in ids]
    return (
        new + [entry for entry in read if slot(entry) not in rebuilt] + state.with_code([*rebuilt.values()])
    )


def _reason_to_skip(mine: Entry, theirs: Entry | None, policy: str) -> str | None:
    if mine.state != "ok":
        return DAMAGED
    if theirs is None or (policy in ("faster", "replace") and _standing(mine) < _standing(theirs)):
        return None
    if not differences(theirs, mine, threshold=0) and (mine.files or mine.digest == theirs.digest):
        return ALREADY_THERE
    return None if policy == "replace" else KEPT


def _standing(tuning: Entry) -> tuple[bool, bool, float]:
    """Lower is better. A time counts only between tunings that were measured with equal care."""
    latency = math.inf if tuning.latency_ms is None or tuning.fact("contended") else tuning.latency_ms
    return bool(tuning.fact("contended")), not tuning.fact("validated"), latency


def send(plan: Plan, remote: Remote, progress: Progress) -> Plan:
    """Carry out a plan from `plan_push`, and return it as it turned out."""
    state, planned = plan.source, plan.incoming
    assert state is not None
    listed, damaged = remote.publish(state, planned, progress)
    sent = set(map(slot, listed))
    plan.skipped += [(entry, DAMAGED) for entry in damaged]
    plan.add = [entry for entry in plan.add if slot(entry) in sent]
    plan.replace = [pair for pair in plan.replace if slot(pair[1]) in sent]
    plan.applied = True
    return plan
