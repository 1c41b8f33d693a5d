"""Taking single entries from a remote, with the checks of fit that `seed` makes."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from cachectl.bundle.reader import by_digest
from cachectl.formats import TIMING_KINDS
from cachectl.model.entry import SEEN_WITHDRAWALS, Entry, Files
from cachectl.remote.catalog.catalog import PARALLEL_REQUESTS, Catalog, Compacted, despite_compaction
from cachectl.remote.catalog.files import version_of
from cachectl.remote.catalog.rows import Row, current
from cachectl.remote.remote import Remote
from cachectl.remote.transports.storage import Storage
from cachectl.store.conflicts import rank, slot_of
from cachectl.store.merging.compatibility import CompatibilityCheck
from cachectl.store.questions import Answer, Question

_KEPT_GROUPS = 4
# A neighbour costs a read of the index. These limit the waste if the job wants none of them.
_NEIGHBOURS_AT_FIRST, _NEIGHBOURS_PER_FETCH = 32, 4


class Fetcher:
    """Lists the remote once, and again at each `refresh`. Several threads may use it at once."""

    def __init__(self, url: str, may_be_new: bool = False) -> None:
        self._url, self._may_be_new = url, may_be_new
        self._catalog: Catalog | None = None
        self._read_ahead = _ReadAhead()
        self._first_listing = threading.Lock()
        self._check_for = cache(lambda target: CompatibilityCheck(target.or_this_machine()))

    def refresh(self) -> Catalog:
        earlier = self._catalog
        storage = earlier.storage if earlier else Storage(self._url)
        version_of(storage, self._may_be_new)  # raises unless it is a remote that this release reads
        catalog = despite_compaction(storage, lambda: Catalog(storage, is_for_lookups=True, earlier=earlier))
        self._catalog = catalog
        return catalog

    def answer(self, question: Question) -> Answer:
        with self._first_listing:
            catalog = self._catalog or self.refresh()
        answer = self._answer_by_id(catalog, question)
        # What the team has withdrawn must not come back under another key.
        if (
            answer.contents
            or answer.problem
            or answer.facts_for_build[SEEN_WITHDRAWALS]
            or not question.alias
        ):
            return answer
        if not (ids := self._equivalents(question)):
            return answer
        other = self._answer_by_id(self._catalog or catalog, question._replace(ids=ids, timing_ids=[]))
        return other._replace(facts_for_build=answer.facts_for_build) if other.contents else answer

    def _equivalents(self, question: Question) -> list[str]:
        """The ids of the entries with the question's alias, the latest first."""

        def look_up() -> list[Row]:
            assert self._catalog and question.alias
            try:
                return self._catalog.rows(self._catalog.ids_with_alias(question.alias) - {*question.ids})
            except Compacted:
                self.refresh()
                raise

        assert self._catalog
        rows = despite_compaction(self._catalog.storage, look_up)
        return list(
            dict.fromkeys(row.entry.id for row in sorted(rows, key=lambda row: -(row.pushed_at or 0)))
        )

    def _answer_by_id(self, catalog: Catalog, question: Question) -> Answer:
        problems: list[str] = []
        ids = {*question.ids, *question.timing_ids}
        remote = Remote(catalog.storage, problems.append, ids=ids, catalog=catalog)
        held = remote.entries()
        offered = [entry for entry in held if question.accepts(entry)]
        chosen, objection = self._choose(remote, offered, question) if offered else ([], None)
        is_absent = not any(entry.id in question.ids for entry in held)
        withdrawals = [row for id in question.ids for row in remote.withdrawals.of(id)]
        if is_absent and withdrawals:
            objection = "the team has withdrawn it"
        elif not (is_absent or chosen or objection or question.passed_over) and question.program_id:
            objection = "it is of another program"
        contents = [(entry, files) for entry in chosen if (files := self._read_ahead.contents_of(entry))]
        if len(contents) < len(chosen):
            contents = list(remote.read(chosen))
        if remote.listing.catalog is not catalog:  # it was compacted meanwhile
            self._catalog = remote.listing.catalog
        is_whole = len(contents) == len(chosen)
        contents.sort(key=lambda pair: pair[0].id not in question.ids)
        return Answer(
            contents if is_whole else [],
            objection,
            next(iter(problems), None),
            replaced_digests=frozenset(remote.predecessors(chosen[0]) if chosen else ()),
            facts_for_build={SEEN_WITHDRAWALS: sorted({row.withdrawn_at or 0 for row in withdrawals})},
        )

    def read_ahead(self, fetched: Entry) -> None:
        """For the time between two questions."""
        catalog = self._catalog
        assert catalog
        with suppress(Exception):  # a fetch that needs what could not be read reports it
            if row := current(catalog.rows([fetched.id])).get(slot_of(fetched)):
                self._read_ahead.after_fetch(catalog, row)

    def _choose(
        self, remote: Remote, offered: list[Entry], question: Question
    ) -> tuple[list[Entry], str | None]:
        """The entry and its timings, or else why the remote's entry does not fit."""
        objections = self._check_for(question.target).objections(remote, offered)
        unfit = {slot_of(entry) for entry, _ in objections}
        fitting = [entry for entry in offered if slot_of(entry) not in unfit]
        fitting.sort(key=lambda entry: rank(entry, [*question.target.gpus, None]))
        main = next((entry for id in question.ids for entry in fitting if entry.id == id), None)
        if main is None:
            return [], next((reason for entry, reason in objections if entry.id in question.ids), None)
        timings = {
            e.id: e for e in reversed(fitting) if e.kind in TIMING_KINDS and e.id in question.timing_ids
        }
        return [main, *(entry for entry in timings.values() if entry.id != main.id)], None


class _ReadAhead:
    """Keeps the neighbours of a fetched entry in memory, since a job's kernels are packed together.

    It decides nothing: each fetch still asks the catalog which version is current.
    """

    def __init__(self) -> None:
        self._groups: deque[dict[str | None, Files]] = deque(maxlen=_KEPT_GROUPS)  # by digest
        self._allowance = _NEIGHBOURS_AT_FIRST
        self._busy = threading.Lock()

    def contents_of(self, entry: Entry) -> Files | None:
        return next((group[entry.digest] for group in self._groups.copy() if entry.digest in group), None)

    def after_fetch(self, catalog: Catalog, row: Row) -> None:
        self._allowance += _NEIGHBOURS_PER_FETCH
        if row.row_group is None or self.contents_of(row.entry) or not self._busy.acquire(blocking=False):
            return
        try:
            pack, groups = catalog.pack(row.pack), [row.row_group]
            neighbours = self._nearest(row.entry, [entry for entry, _ in pack.rows(groups=groups)])
            self._allowance -= len(neighbours)
            if neighbours:
                self._groups.append(
                    {e.digest: files for e, files in pack.take(by_digest(neighbours), groups)}
                )
            with ThreadPoolExecutor(1 if catalog.storage.is_local else PARALLEL_REQUESTS) as pool:
                list(pool.map(catalog.rows, [[entry.id] for entry in neighbours]))  # an index remembers them
        finally:
            self._busy.release()

    def _nearest(self, fetched: Entry, group: list[Entry]) -> list[Entry]:
        start = next((at for at, entry in enumerate(group) if entry.id == fetched.id), 0)
        by_distance = (group[at] for at in sorted(range(len(group)), key=lambda at: abs(at - start)))
        unread = [entry for entry in by_distance if entry.id != fetched.id and not self.contents_of(entry)]
        return unread[: self._allowance]
