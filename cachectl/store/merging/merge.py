"""Planning a merge of some states into a destination: the caches, or a remote."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from cachectl.errors import CachectlError, UsageError
from cachectl.formats import FORMATS, TIMING_KINDS, TUNING_KINDS
from cachectl.machine.gpus import is_model
from cachectl.machine.target import Target
from cachectl.model.entry import Entry, Files
from cachectl.states.state import State
from cachectl.store.conflicts import GpuOrder, Slot, differences, merit, rank, slot_of, timings_link
from cachectl.store.content_check import refusal
from cachectl.store.live import Live
from cachectl.store.plan import DAMAGED, Plan, skip_unknown_kinds
from cachectl.util.grouping import grouped
from cachectl.util.units import count

POLICIES = ("keep", "replace", "faster", "fail")
OUTRANKED = "another input has it"

Inputs = Sequence[tuple[State, Sequence[Entry]]]
ALREADY_THERE = "already there"


class Destination(ABC):
    """What a merge leaves to the place that it goes into."""

    state: State
    kept: str  # the reason shown for an offered version that lost to the destination's own
    nothing_happened: str

    @abstractmethod
    def slot(self, entry: Entry) -> Slot:
        """The versions with one slot compete, and the destination holds one of them."""

    def gpu_order(self, held: Entry | None) -> GpuOrder:
        """For a slot whose versions are of different GPU models. `held` is the version that is there now."""
        return ()

    def is_for(self, gpu: str) -> bool:
        """Whether this model is known to be one that the destination is meant for."""
        return True

    def place(self, entry: Entry) -> Entry:
        """The entry under the key that it gets here."""
        return entry

    def with_code(self, held: Sequence[Entry]) -> list[Entry]:
        """With their code and their programs."""
        return self.state.with_code_and_programs(held)

    def why_unwanted(self, entry: Entry) -> str | None:
        """Why an entry is skipped before any comparison."""
        return DAMAGED if entry.state != "ok" else FORMATS[entry.family].why_immovable(entry)

    def why_redundant(self, entry: Entry, others: Sequence[Entry]) -> str | None:
        """Why an entry is skipped although its slot is free. The `others` that are held share its key."""
        return None

    def can_replace(self, held: Entry) -> bool:
        return True

    def removable(self) -> list[Entry]:
        return []


class IntoCaches(Destination):
    """A cache holds one version of each entry, so the versions of all GPU models compete."""

    kept, nothing_happened = "the one here was kept", "nothing was changed"

    def __init__(self, live: Live, target: Target, offered: Iterable[Entry]) -> None:
        self.state = self._live = live
        self._target = target
        self._offered_models = {entry.gpu for entry in offered if entry.gpu}

    def slot(self, entry: Entry) -> Slot:
        return Slot(entry.id)

    def gpu_order(self, held: Entry | None) -> GpuOrder:
        """Failing the target's own model, a cache stays with the model that it holds."""
        return [*self._wanted_models, *filter(None, [held and held.gpu, *self._held_models])]

    def is_for(self, gpu: str) -> bool:
        return gpu in self._wanted_models

    @cached_property
    def _wanted_models(self) -> list[str | None]:
        """The target's GPUs as the entries spell them. A tuning of an unknown GPU may be its own too."""
        target = self._target.or_this_machine()
        spelt = sorted(self._offered_models.union(self._held_models))
        named = [
            name for gpu in (*target.gpus, *target.accepted_gpus) for name in spelt if is_model(name, gpu)
        ]
        return [*named, None] if target.gpus else [*named]

    @cached_property
    def _held_models(self) -> list[str]:
        """The most common first."""
        numbers = Counter(e.gpu for e in self._live.entries() if e.gpu and e.kind in TUNING_KINDS)
        return sorted(numbers, key=lambda model: (-numbers[model], model))

    def place(self, entry: Entry) -> Entry:
        entry = entry._replace(cache=None) if entry.cache else entry
        return FORMATS[entry.family].place(self._live.locations.cache(entry.family), entry)

    def why_unwanted(self, entry: Entry) -> str | None:
        if entry.is_unsafe:
            raise refusal(entry, entry.problem or "")
        return super().why_unwanted(entry) or self._live.locations.cache(entry.family).unreachable

    def can_replace(self, held: Entry) -> bool:
        return self._live.cache_of(held).writable

    def removable(self) -> list[Entry]:
        return self._live.own_entries()


class Offer(NamedTuple):
    entry: Entry  # under the key that it gets in the destination
    original: Entry
    state: State

    def under(self, key: str) -> Offer:
        return self._replace(entry=self.entry.under(key))


class Merge:
    def __init__(self, destination: Destination, plan: Plan, policy: str) -> None:
        if policy not in POLICIES:
            raise UsageError(f"--on-conflict takes {', '.join(POLICIES)}, not {policy!r}")
        self._destination, self._plan, self._policy = destination, plan, policy
        self._taken: dict[Slot, Offer] = {}
        # For each winning config, the states that have it. Its timings must come from one of them.
        self._winners_from: dict[tuple[str | None, str | None], set[State]] = {}
        self.held: dict[Slot, Entry] = {}
        self._held_by_key: dict[str, list[Entry]] = {}
        self.guessed_models: set[str] = set()  # chosen among several, though they are not the target's

    def run(self, inputs: Inputs) -> None:
        offers = self._arranged(self._with_digests(self._offers(inputs)))
        self._held_by_key = grouped(self.held.values(), lambda entry: entry.native_id)
        by_slot = grouped(offers, lambda offer: self._destination.slot(offer.entry))
        for slot, rivals in sorted(by_slot.items(), key=lambda item: item[1][0].entry.kind in TIMING_KINDS):
            self._decide(slot, rivals)
        self._remove_timings_of_replaced_configs()
        self._plan.source = _Taken(self._taken.values())
        if self._plan.conflicts and self._policy == "fail":
            entry = self._plan.conflicts[0][1]
            raise CachectlError(
                f"{count(len(self._plan.conflicts), 'conflict')}, such as {entry.kind} {entry.label} ({entry.id[:8]}); "
                f"{self._destination.nothing_happened}: `cachectl diff` shows them, and --on-conflict settles them"
            )

    def _offers(self, inputs: Inputs) -> list[Offer]:
        offers = []
        for state, entries in inputs:
            skip_unknown_kinds(state, self._plan)
            for entry in entries:
                if reason := self._destination.why_unwanted(entry):
                    self._plan.skipped.append((entry, reason))
                else:
                    offers.append(Offer(self._destination.place(entry), entry, state))
        return offers

    def _with_digests(self, offers: list[Offer]) -> list[Offer]:
        """Read only the entries that have several versions. Where their bytes differ, also hash their code."""
        there, versions = self._destination.state, Counter(offer.entry.native_id for offer in offers)
        held = [entry for entry in there.entries() if entry.native_id in versions]
        held = there.with_digests(held, [offer.entry for offer in offers])
        contested = {entry.native_id for entry in held}.union(id for id, n in versions.items() if n > 1)
        offers = self._read(
            offers,
            lambda entry: entry.native_id in contested,
            lambda state, own: state.with_digests(own, held),
        )

        compared = held + [offer.entry for offer in offers if offer.entry.native_id in contested]
        digests = Counter(
            id for id, _ in {(entry.native_id, entry.digest) for entry in compared if entry.files}
        )
        differing = {id for id, number in digests.items() if number > 1}
        held = [entry for entry in held if entry.native_id not in differing] + self._destination.with_code(
            [entry for entry in held if entry.native_id in differing]
        )
        self.held = {self._destination.slot(entry): entry for entry in held}
        return self._read(offers, lambda entry: entry.native_id in differing, State.with_code_and_programs)

    def _read(
        self,
        offers: list[Offer],
        is_wanted: Callable[[Entry], bool],
        read: Callable[[State, list[Entry]], list[Entry]],
    ) -> list[Offer]:
        result = [offer for offer in offers if not is_wanted(offer.entry)]
        for state, own in grouped((o for o in offers if is_wanted(o.entry)), lambda o: o.state).items():
            entries = read(state, [offer.original for offer in own])
            result += [Offer(self._destination.place(entry), entry, state) for entry in entries]
        return result

    def _arranged(self, offers: list[Offer]) -> list[Offer]:
        return offers

    def _decide(self, slot: Slot, rivals: list[Offer]) -> None:
        plan, held, first = self._plan, self.held.get(slot), rivals[0].entry
        versions = ([held] if held else []) + [offer.entry for offer in rivals]
        has_several_models = first.kind in TUNING_KINDS and len({entry.gpu for entry in versions}) > 1
        gpus = self._destination.gpu_order(held) if has_several_models else ()
        tuning = (timings_link(first), slot[1])
        sources = self._winners_from.get(tuning) if first.kind in TIMING_KINDS else None
        if len(rivals) > 1:
            rivals.sort(key=lambda offer: (offer.state not in (sources or ()), rank(offer.entry, gpus)))
        best = rivals[0]

        plan.skipped += [(offer.original, OUTRANKED) for offer in rivals[1:]]
        others = (other for other in versions if other is not best.entry and other.state == "ok")
        if rival := next((other for other in others if differences(other, best.entry)), None):
            plan.conflicts.append((rival, best.entry))

        if sources is None or {best.state, self._destination.state} <= sources:
            reason = self._reason_to_skip(held, best.entry, gpus)
        else:
            reason = None if best.state in sources else self._destination.kept
        if tuning[0] and first.kind not in TIMING_KINDS and reason != DAMAGED:
            self._winners_from[tuning] = self._states_with_winner(rivals, reason, gpus)

        if reason is None:
            self._taken[slot] = best
            self._note_guessed_model(rivals)
        if reason or (held and first.kind in TIMING_KINDS and _is_same_version(held, best.entry)):
            plan.skipped.append((best.entry, reason or ALREADY_THERE))
        elif held and self._destination.can_replace(held):
            plan.replace.append((held, best.entry._replace(cache=held.cache) if held.cache else best.entry))
        else:
            plan.add.append(best.entry)

    def _reason_to_skip(self, held: Entry | None, offered: Entry, gpus: GpuOrder) -> str | None:
        if offered.state != "ok":
            return DAMAGED
        if held is None:
            return self._destination.why_redundant(offered, self._held_by_key.get(offered.native_id, []))
        if held.state != "ok":
            return None
        is_ranked = self._policy in ("faster", "replace") and (
            offered.kind in TUNING_KINDS or offered.latency_ms
        )
        if not differences(held, offered, threshold=0) and (held.files or held.digest == offered.digest):
            # The same tuning is still taken if more is known about it, as when it has been validated since.
            return None if is_ranked and merit(offered, gpus) < merit(held, gpus) else ALREADY_THERE
        is_better = is_ranked and rank(offered, gpus) < rank(held, gpus)
        return None if self._policy == "replace" or is_better else self._destination.kept

    def _states_with_winner(self, rivals: list[Offer], reason: str | None, gpus: GpuOrder) -> set[State]:
        if reason == self._destination.kept:
            return {self._destination.state}
        best = rivals[0].entry
        equal = {
            offer.state
            for offer in rivals
            if offer.entry.config == best.config and merit(offer.entry, gpus) == merit(best, gpus)
        }
        return equal | {self._destination.state} if reason == ALREADY_THERE else equal

    def _note_guessed_model(self, rivals: list[Offer]) -> None:
        best = rivals[0].entry
        is_contested = best.kind in TUNING_KINDS and any(o.entry.gpu not in (None, best.gpu) for o in rivals)
        if is_contested and best.gpu and not self._destination.is_for(best.gpu):
            self.guessed_models.add(best.gpu)

    def _remove_timings_of_replaced_configs(self) -> None:
        winners = (old for old, _ in self._plan.replace if old.kind not in TIMING_KINDS)
        replaced = set(map(timings_link, winners)) - {None}
        self._plan.remove += [
            entry
            for entry in (self._destination.removable() if replaced else ())
            if entry.kind in TIMING_KINDS and timings_link(entry) in replaced
            if self._destination.slot(entry) not in self._taken
        ]


def _is_same_version(held: Entry, offered: Entry) -> bool:
    return held.digest == offered.digest and merit(held) == merit(offered)


class _Taken(State):
    """The offers that a plan takes, under the keys that they get in the destination."""

    name = "the inputs"

    def __init__(self, offers: Iterable[Offer]) -> None:
        self._offers = {offer.entry.id: offer for offer in offers}

    def entries(self) -> list[Entry]:
        return [offer.entry for offer in self._offers.values()]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        for state, own in grouped(entries, lambda entry: self._offers[entry.id].state).items():
            originals = [self._offers[entry.id].original for entry in own]
            by_id = grouped(zip(originals, own, strict=True), lambda pair: pair[0].id)
            for read, files in state.read(originals):
                pairs = by_id[read.id]  # several where a bundle or a remote has several programs
                placed = next((new for old, new in pairs if slot_of(old) == slot_of(read)), pairs[0][1])
                moved = read._replace(
                    id=placed.id, key=placed.key, cache=placed.cache, links=placed.links, facts=placed.facts
                )
                yield placed if moved == placed else moved, files  # an equal copy would only take memory
