"""Planning an import: which version of each entry the caches end up with, whatever the order of the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cachectl.entry import Entry, Files
from cachectl.errors import CachectlError, UsageError
from cachectl.formats import FORMATS, TIMING_KINDS
from cachectl.grouping import grouped
from cachectl.operations.diff import differences
from cachectl.state import State, preference
from cachectl.store.executor import DAMAGED, refusal
from cachectl.store.live import Live
from cachectl.store.plan import Plan
from cachectl.units import count

POLICIES = ("keep", "replace", "faster", "fail")
ALREADY_THERE = "already there"
KEPT = "the one here was kept"
OUTRANKED = "another input has it"


class _Offer(NamedTuple):
    entry: Entry
    state: State


class _Chosen(State):
    """The versions that won, under the keys that they get here."""

    name = "the inputs"

    def __init__(self, live: Live) -> None:
        self._live = live
        self.offers: dict[str, _Offer] = {}

    def placed(self, entry: Entry) -> Entry:
        return FORMATS[entry.family].place(self._live.locations.cache(entry.family), entry)

    def entries(self) -> list[Entry]:
        return [self.placed(offer.entry) for offer in self.offers.values()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        for state, own in _by_state([self.offers[entry.id] for entry in entries]).items():
            yield from ((self.placed(entry), files) for entry, files in state.read(own))


def plan_merge(
    live: Live,
    inputs: Sequence[tuple[State, Sequence[Entry]]],
    plan: Plan,
    on_conflict: str = "keep",
    *,
    reject: Callable[[Entry], str | None] | None = None,
    gpu: str | None = None,
) -> Plan:
    """Fill `plan` from each state's given entries.

    `reject` gives the reason to skip an entry. Of several GPU models' versions, that of `gpu` is preferred.
    """
    if on_conflict not in POLICIES:
        raise UsageError(f"--on-conflict takes {', '.join(POLICIES)}, not {on_conflict!r}")
    plan.source = chosen = _Chosen(live)
    offers: dict[str, list[_Offer]] = {}
    for state, entries in inputs:
        for entry in entries:
            if reason := _unusable(entry, live) or (reject and reject(entry)):
                plan.skipped.append((entry, reason))
            else:
                offers.setdefault(chosen.placed(entry).id, []).append(_Offer(entry, state))
    present = _look_closer(live, offers, chosen)
    _Merger(live, plan, chosen, present, on_conflict, gpu).run(offers)
    if plan.conflicts and on_conflict == "fail":
        entry = plan.conflicts[0][1]
        raise CachectlError(
            f"{count(len(plan.conflicts), 'conflict')}, such as {entry.kind} {entry.label} ({entry.id[:8]}); "
            "nothing was changed: `cachectl diff` shows them, and --on-conflict settles them"
        )
    if moved := sum(entry.points_to is not None for entry in present.values()):
        plan.notes.append(
            f"{count(moved, 'kernel')} here point to another directory: run `cachectl verify --repair`"
        )
    return plan


def _unusable(entry: Entry, live: Live) -> str | None:
    if entry.is_unsafe:
        raise refusal(entry, entry.problem or "")
    return DAMAGED if entry.state != "ok" else live.locations.cache(entry.family).unreachable


def _by_state(offers: Sequence[_Offer]) -> dict[State, list[Entry]]:
    groups = grouped(offers, lambda offer: offer.state)
    return {state: [offer.entry for offer in own] for state, own in groups.items()}


def _look_closer(live: Live, offers: dict[str, list[_Offer]], chosen: _Chosen) -> dict[str, Entry]:
    """Give rival versions their digests, and where those differ their code digests. Returns the live ones."""

    def refresh(ids: Sequence[str], look: Callable[[State, list[Entry]], list[Entry]]) -> None:
        rivals = [offer for id in ids for offer in offers[id]]
        offers.update((id, []) for id in ids)
        for state, entries in _by_state(rivals).items():
            for entry in look(state, entries):
                offers[chosen.placed(entry).id].append(_Offer(entry, state))

    present = {entry.id: entry for entry in live.with_digests([e for e in live.entries() if e.id in offers])}
    contested = [id for id, rivals in offers.items() if len(rivals) > 1 or id in present]
    refresh(contested, lambda state, entries: state.with_digests(entries))
    differing = [
        id
        for id in contested
        if any(offer.entry.files for offer in offers[id])
        and len(
            {offer.entry.digest for offer in offers[id]} | ({present[id].digest} if id in present else set())
        )
        > 1
    ]
    refresh(differing, lambda state, entries: state.with_code(entries))
    return present | {
        entry.id: entry for entry in live.with_code([present[id] for id in differing if id in present])
    }


class _Merger:
    def __init__(
        self, live: Live, plan: Plan, chosen: _Chosen, present: dict[str, Entry], policy: str, gpu: str | None
    ) -> None:
        self._live, self._plan, self._chosen, self._present = live, plan, chosen, present
        self._policy, self._gpu = policy, gpu
        self._sides: dict[str, State] = {}  # by link: where a winner, and so its timings, come from

    def run(self, offers: dict[str, list[_Offer]]) -> None:
        for id in sorted(
            offers, key=lambda id: any(offer.entry.kind in TIMING_KINDS for offer in offers[id])
        ):
            if offers[id]:
                self._settle(id, offers[id])
        beaten = {old.links[0] for old, _ in self._plan.replace if old.links and old.kind not in TIMING_KINDS}
        self._plan.remove += [
            entry
            for entry in (self._live.own_entries() if beaten else ())
            if entry.kind in TIMING_KINDS and entry.links and entry.links[0] in beaten
            if entry.id not in self._chosen.offers
        ]

    def _settle(self, id: str, rivals: list[_Offer]) -> None:
        plan, mine = self._plan, self._present.get(id)
        first = self._chosen.placed(rivals[0].entry)
        is_evidence = first.kind in TIMING_KINDS
        side = self._sides.get(first.links[0]) if is_evidence and first.links else None
        if len(rivals) > 1:
            rivals.sort(key=lambda offer: (offer.state is not side, preference(offer.entry, self._gpu)))
        best, theirs = rivals[0], self._chosen.placed(rivals[0].entry)
        plan.skipped += [(offer.entry, OUTRANKED) for offer in rivals[1:]]
        versions = ([mine] if mine else []) + [offer.entry for offer in rivals[1:]]
        if rival := next(
            (other for other in versions if other.state == "ok" and differences(other, theirs)), None
        ):
            plan.conflicts.append((rival, theirs))
        reason = self._reason_to_skip(mine, theirs) if side is None else None if best.state is side else KEPT
        if not is_evidence and theirs.links and reason in (None, KEPT):
            self._sides[theirs.links[0]] = self._live if reason else best.state
        if reason is None:
            self._chosen.offers[id] = best
        if reason or (mine and is_evidence and mine.digest == theirs.digest):
            plan.skipped.append((theirs, reason or ALREADY_THERE))
        elif mine and self._live.cache_of(mine).writable:
            plan.replace.append((mine, theirs))
        else:
            plan.add.append(theirs)

    def _reason_to_skip(self, mine: Entry | None, theirs: Entry) -> str | None:
        if theirs.state != "ok":
            return DAMAGED
        if mine is None or mine.state != "ok":
            return None
        if not differences(mine, theirs, threshold=0) and (mine.files or mine.digest == theirs.digest):
            return ALREADY_THERE
        wins = self._policy == "replace" or (self._policy == "faster" and _is_faster(theirs, mine))
        return None if wins else KEPT


def _is_faster(theirs: Entry, mine: Entry) -> bool:
    """Times from different GPU models or from a busy GPU are never compared. A quiet tuning beats a busy one."""
    if theirs.gpu != mine.gpu or theirs.latency_ms is None or theirs.fact("contended"):
        return False
    if mine.fact("contended") or (
        mine.latency_ms is None and mine.config is None
    ):  # or all its candidates failed
        return True
    return mine.latency_ms is not None and theirs.latency_ms < mine.latency_ms
