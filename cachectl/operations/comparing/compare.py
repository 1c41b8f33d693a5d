"""`diff`: comparing the entries of two states, pair by pair."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.errors import NoMatch, UsageError
from cachectl.formats import TIMING_KINDS
from cachectl.formats.candidates import candidates_of
from cachectl.formats.resources import stated_resources, with_resources
from cachectl.model.entry import Entry
from cachectl.operations.caches import Caches, Path
from cachectl.operations.comparing import causes
from cachectl.operations.comparing.diff import Changed, Diff, latency_ratio
from cachectl.operations.comparing.gate import judge, unfinished_run
from cachectl.operations.comparing.pairing import Pair, pair
from cachectl.operations.comparing.side import Side
from cachectl.operations.comparing.source_diffs import source_diffs
from cachectl.operations.listing.timings import tunings_with_timings
from cachectl.operations.selecting import Selection
from cachectl.runs.choices import with_their_tuners_kinds
from cachectl.runs.state import RunState
from cachectl.states.selector import is_id
from cachectl.states.state import Notify, State
from cachectl.store import versions
from cachectl.store.conflicts import differences
from cachectl.store.locations import Locations


@dataclass(frozen=True)
class DiffOptions:
    """As the parameters of `Store.diff`."""

    threshold: float
    sources: bool
    check: bool
    stage: str | None
    previews: int
    fail_if_slower: float | None


def compare(
    caches: Caches, a: Path | Entry, b: Path | Entry, select: Selection, options: DiffOptions
) -> Diff:
    # The logs of B's run may be in the store of a root that B names.
    roots = [] if isinstance(b, Entry) or not os.path.isdir(b) else [os.fspath(b)]
    stores = [each.store for each in (caches.locations, *map(Locations.resolve, roots))]
    if ids := _as_ids(caches, a, b):
        live = caches.live()
        old, new = (live.with_digests(caches.chooser(id).require_any(live.entries()))[0] for id in ids)
        side, diff = Side(live), Diff(names=(old.id[:8], new.id[:8]))
        return _completed(diff, side, side, [(old, new)], options, caches.notify, stores)
    if isinstance(a, Entry) or isinstance(b, Entry):
        raise UsageError("diff takes two states or two entries, not one of each")
    with caches.open(a) as earlier, caches.open(b) as later:
        in_a, in_b = _chosen(caches, earlier, later, select, options)
        in_a = earlier.with_digests(in_a, in_b)
        pairs, removed, added = pair(in_a, later.with_digests(in_b, in_a))
        gone = sorted(
            {name for state in (earlier, later) if isinstance(state, RunState) for name in state.gone}
        )
        diff = Diff(_sorted(added), _sorted(removed), names=(earlier.name, later.name), gone=gone)
        diff.unfinished = unfinished_run(earlier, later)
        return _completed(diff, Side(earlier), Side(later), pairs, options, caches.notify, stores)


def _as_ids(caches: Caches, *given: Path | Entry) -> list[str]:
    """The two ids, if both are entries or their ids. A snapshot or file of that name takes precedence."""
    words = [each.id if isinstance(each, Entry) else each for each in given]
    ids = [word for word in words if isinstance(word, str) and is_id(word) and not os.path.exists(word)]
    return [] if len(ids) < 2 or any(map(caches.is_snapshot, ids)) else ids


def _chosen(
    caches: Caches, a: State, b: State, select: Selection, options: DiffOptions
) -> tuple[list[Entry], list[Entry]]:
    chooser, in_a, in_b = caches.chooser(select), versions.current(a.entries()), versions.current(b.entries())
    caches.emptiness.require_recognised(a)
    caches.emptiness.require_recognised(b)
    selectable = with_their_tuners_kinds(in_a + in_b)
    try:
        chosen = chooser.require_each(selectable)
    except NoMatch:
        if options.check or options.fail_if_slower is not None:
            raise
        chooser.warn_of_unmatched(chosen := chooser.among(selectable), selectable)
    ids = {entry.id for entry in chosen}
    return [entry for entry in in_a if entry.id in ids], [entry for entry in in_b if entry.id in ids]


def _completed(
    diff: Diff,
    a: Side,
    b: Side,
    pairs: list[Pair],
    options: DiffOptions,
    notify: Notify,
    stores: Sequence[str],
) -> Diff:
    # A slowdown that fails the gate must be listed.
    threshold = min(options.threshold, math.inf if options.fail_if_slower is None else options.fail_if_slower)
    rebuilt = [(old, new) for old, new in pairs if old.digest != new.digest]
    a.read(old for old, _ in rebuilt)
    b.read(new for _, new in rebuilt)
    for old, new in pairs:
        change = _change(a, old, b, new, threshold)
        if change.what:
            diff.changed.append(change)
        else:
            diff.same += 1
            if new.kind not in TIMING_KINDS and (ratio := latency_ratio(old, new)):
                diff.steady.append(ratio)
    diff.changed = _explained(a, b, diff.changed) if diff.changed else []
    diff.changed.sort(
        key=lambda each: (math.inf if each.ratio is None else -each.ratio, each.b.label, each.b.id)
    )

    if options.sources or options.stage:
        diff.sources |= source_diffs(a, b, diff.changed, options.stage, notify)
    elif options.previews and a.has_contents and b.has_contents:
        diff.sources |= source_diffs(a, b, diff.changed, None, notify, most=options.previews)
    if options.fail_if_slower is not None:
        diff.gate = judge(diff, a, b, pairs, options.fail_if_slower, stores)
    return diff


def _change(a: Side, old: Entry, b: Side, new: Entry, threshold: float) -> Changed:
    if old.digest == new.digest:
        return Changed(old, new, _with_compiler(differences(old, new, threshold), old, new))
    (old, old_instructions), (new, new_instructions) = a.code_of(old), b.code_of(new)
    what = differences(old, new, threshold)
    if "config" in what and causes.has_same_winner(old, new):
        what.remove("config")
    if any(causes.resource_changes(old, new)):
        what.append("resources")
    is_same_code = old.state == new.state and old_instructions and old_instructions == new_instructions
    if "code" in what and is_same_code:
        what[what.index("code")] = "compiler"
    return Changed(old, new, _with_compiler(what, old, new))


def _with_compiler(what: list[str], old: Entry, new: Entry) -> list[str]:
    is_another = old.kind == new.kind and old.producer and new.producer and old.producer != new.producer
    return [*what, "compiler"] if what and is_another and "compiler" not in what else what


def _explained(a: Side, b: Side, changed: list[Changed]) -> list[Changed]:
    """Each change with its causes. A tuning also gets its candidates, and its winner's resources."""
    a.read(a.kernel_of(change.a) for change in changed)
    b.read(b.kernel_of(change.b) for change in changed)
    timed_a, timed_b = (
        {(entry.id, entry.gpu): entry for entry in tunings_with_timings(side.state, entries)}
        for side, entries in ((a, [each.a for each in changed]), (b, [each.b for each in changed]))
    )
    explained = []
    for old, new, what, *_ in changed:
        code_a, code_b = a.code_of(a.kernel_of(old)), b.code_of(b.kernel_of(new))
        explained.append(
            Changed(
                with_resources(old, stated_resources(code_a.entry)),
                with_resources(new, stated_resources(code_b.entry)),
                what,
                causes.causes_of(old, new, code_a, code_b),
                causes.unknown_causes(old, new, code_a, code_b),
                tuple(candidates_of(timed_a.get((old.id, old.gpu), old), {})),
                tuple(candidates_of(timed_b.get((new.id, new.gpu), new), {})),
            )
        )
    return explained


def _sorted(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.kind, entry.label, entry.signature or "", entry.id))
