"""FlagGems' `LibTuner` and its database."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import math
import os
import re
import sys
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from cachectl.formats.base.database import Failure, failure_of
from cachectl.formats.flaggems import CONFIG, TIMINGS
from cachectl.formats.flaggems.tables import Table, dump_values, table_for_program, unpack
from cachectl.hooks.adapters.flaggems import TableWithWinners, library
from cachectl.hooks.adapters.triton.config_tuning import ConfigTuning, as_winner, key_of, named_arguments
from cachectl.hooks.explain.texts import stable_repr
from cachectl.hooks.fetching.tiers import fetch
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import hook_store, misses, winners
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.probes import Probe
from cachectl.hooks.serve.request import Place
from cachectl.hooks.serve.tuning import Winner
from cachectl.hooks.session import session, summary
from cachectl.model.cache import Cache, absolute
from cachectl.model.entry import Files
from cachectl.model.program_keys import program_in
from cachectl.store.locations import Locations

_COUNTERS = ("benchmark_success_count", "benchmark_cache_hit_count")


def run(original: Hook, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Called once per kind of launch by a `LibEntry`, and without one at every launch, so it must be quick."""
    if getattr(tuner, "_run_mode", "normal") != "normal":
        return _run_policy(original, tuner, args, kwargs)
    if len(tuner.configs) <= 1:
        return original(tuner, *args, **kwargs)
    if not isinstance(tuner.cache, TableWithWinners):  # from 5.3 a change of tuning mode assigns a new one
        tuner.cache = TableWithWinners(tuner.cache)
    key = key_of(tuner, args, kwargs)
    if key in tuner.cache.winners:
        return original(tuner, *args, **kwargs)
    job = _TableTuning(tuner, key, args, kwargs, original)
    winner = winners.serve_tuning(job)
    tuner.cache.winners[key] = winner.native
    job.leave_as_after_a_sweep(winner)
    result = original(tuner, *args, **kwargs)
    vars(tuner).update(job.counters)
    return result


def _run_policy(original: Hook, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under `use_run_mode` FlagGems chooses from timings and keeps no winner, so `serve_tuning` has no part."""
    job = _TableTuning(tuner, key_of(tuner, args, kwargs), args, kwargs, original)
    job.reusing = job.storing = True
    job.request.not_cacheable = "use_run_mode keeps no winner, and a timing is missing"
    with ExitStack() as stack, within(call=job):
        job.fetch_timings = cache(lambda: _fetch_timings(job))
        job.before_timing = cache(lambda: stack.enter_context(misses.recording_miss(job.request)))
        result = original(tuner, *args, **kwargs)
    if job.before_timing.cache_info().misses:
        winners.record_timings_built(job, {})
    else:
        winners.record_timings_used(job)
    return result


def _fetch_timings(job: _TableTuning) -> bool:
    """Only missing ones, since timings that were taken here are as good as the remote's."""
    missing = (place for _, place in job.timing_entries() if not hook_store.find(place))
    requests = [
        dataclasses.replace(job.request, kind=TIMINGS, places=[p], not_cacheable=None) for p in missing
    ]
    return any(list(map(fetch, requests)))


def get_timing(original: Hook, table: Any, config: Any) -> Any:
    job = context.call
    if not isinstance(job, _TableTuning):
        return original(table, config)
    timing = job.guarded(original, table, config) if job.reusing else None
    if not timing and job.fetch_timings():
        timing = job.guarded(original, table, config)
    if timing:
        job.timings[config] = timing
    else:
        job.before_timing()
    return timing


def set_timing(original: Hook, table: Any, config: Any, timing: Any) -> None:
    job = context.call
    if not isinstance(job, _TableTuning):
        original(table, config, timing)
        return
    job.timings[config] = timing
    if job.storing:
        job.guarded(original, table, config, timing)
    else:
        job.timing_table = table


class _EmptyTable(Probe):
    """Stops `LibTuner.run` between choosing a winner and launching it."""

    def __contains__(self, key: Any) -> bool:
        return False

    def __setitem__(self, key: Any, config: Any) -> None:
        self.stop(config)


class _TableTuning(ConfigTuning):
    def __init__(
        self, tuner: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Hook
    ) -> None:
        super().__init__(CONFIG, tuner, key, args, kwargs)
        self._run = run
        self._table = tuner.cache.table if isinstance(tuner.cache, TableWithWinners) else tuner.cache
        self._model = self._table.model
        self.reusing = self.storing = False  # whether FlagGems reads, and writes, timings as it goes
        self.timing_table: Any = None  # where it would have written them otherwise
        self._cache, self._file = _database(self._model.engine.url)
        self.request.places = [self._place(self._table.table_name, key)]
        self.request.copy_of = self._in_own_table
        self._pruned: list[Any] | None = None
        self.before_timing: Any = lambda: None
        self.fetch_timings: Any = lambda: False
        self.counters: dict[str, int] = {}  # what FlagGems counted in the sweep
        # From 5.3.4 timings are keyed by the exact arguments and the way of timing, and winners by buckets.
        by_name = named_arguments(tuner, args, kwargs)
        self._timing_key = tuner.get_benchmark_key(by_name) if hasattr(tuner, "get_benchmark_key") else key

    def _place(self, table: str, key_values: Any, config: Any = None) -> Place:
        """From 5.0 a table's name ends in a hash of its primary key's columns."""
        key = self._model.get_key_dict(key_values)
        columns = [*key, *(self._model.get_config_dict(config) if config else ())]
        if vars(sys.modules[type(self._model).__module__]).keys() & {"md5", "hashlib"}:
            table += "-" + hashlib.md5("".join(columns).encode(), usedforsecurity=False).hexdigest()
        values = [int(value) if isinstance(value, bool) else value for value in key.values()]
        return Place(self._cache, f"{self._file}/{table}/{dump_values(values)}")

    def compiler_traits(self) -> dict[str, Any]:
        """FlagGems' keys hold only the Triton release and the GPU model, in the database's file name."""
        traits, gpu = super().compiler_traits(), self.request.gpu()
        release = ".".join(traits["producer"].split(".")[:2])
        return {"producer": release, "target": gpu and gpu.name}

    def key_without_source(self) -> object:
        return self._file, self.name.candidates, stable_repr(self.key)

    def _in_own_table(self, files: Files) -> Files:
        table, rows = unpack(files)
        return Table(self.request.places[0].key.split("/")[1], table.columns).pack(rows)

    def guarded(self, query: Hook, *args: Any) -> Any:
        """FlagGems would end the job on a database that is read-only, full, busy or damaged."""
        from sqlalchemy.exc import SQLAlchemyError

        try:
            return query(*args)
        except SQLAlchemyError as error:
            failure = failure_of(error)
            if failure in (Failure.READ_ONLY, Failure.CANNOT_OPEN, Failure.FULL, Failure.DISK_ERROR):
                session.cannot_write(error)
            elif failure in (Failure.NOT_A_DATABASE, Failure.CORRUPT):
                self.request.damage = "FlagGems' database is damaged"
            else:
                session.warn("database", f"FlagGems' database fails ({summary(error)}); the job goes on")
            return None

    @property
    def _is_key_shared(self) -> bool:
        """FlagGems' timings are then another program's, so this one's are kept as a fact."""
        return program_in(self.request.places[0].key) is not None

    def _timing_places(self, config: Any) -> list[Place]:
        """The timings of this call, and of the call that made the winner, which may be another in its bucket."""
        if self._is_key_shared:
            return []
        own = self._place(self.tuner.benchmark_table_name, self._timing_key, config)
        table = "/".join(own.key.split("/")[:2])
        made_with = self.stored_entry and self.stored_entry.fact("timing_key")
        return list(dict.fromkeys([own, *([own._replace(key=f"{table}/{made_with}")] if made_with else [])]))

    def timing_entries(self) -> list[tuple[str, Place]]:
        places = (place for config in self.tuner.configs for place in self._timing_places(config))
        return [(TIMINGS, place) for place in dict.fromkeys(places)]

    def facts_of(self, winner: Winner) -> dict[str, Any]:
        if not self.timings:
            return super().facts_of(winner)
        made_with = self.stored_entry and self.stored_entry.fact("timing_key")
        own = None if self._timing_key == self.key else self._place("", self._timing_key).key.split("/", 2)[2]
        facts = super().facts_of(winner) | (self.timings_fact() if self._is_key_shared else {})
        return facts | {"latency_ms": winner.latency_ms, "timing_key": made_with or own}

    def _table_of_program(self) -> Any:
        key = self.request.places[0].key  # it may be an equivalent entry's, in another table
        name = table_for_program(re.sub("-[0-9a-f]{32}$", "", key.split("/")[1]), program_in(key))
        return self._table if name == self._table.table_name else type(self._table)(name, self._model)

    def load(self) -> Winner | None:
        config = self.guarded(self._table_of_program().get, self.key)
        # The candidate, if it is one, still has its `pre_hook`.
        return config and self.decode(as_winner(config).config)[0]

    def to_sweep(self) -> list[Winner]:
        if self._pruned is None:
            probe = copy.copy(self.tuner)
            probe.nargs = self.named_positionals()
            self._pruned = list(as_framework_call(probe.prune_configs)(self.kwargs))
        return list(map(as_winner, self._pruned))

    def compile(self, candidates: list[Winner]) -> None:
        if isinstance(self.tuner, library().LibTuner.get("default")):  # another policy may time only a few
            super().compile(candidates)

    def sweep(self, candidates: list[Winner] | None, *, reuse: bool, precise: bool = False) -> Winner:
        if self.request.damage:
            self._model.engine.dispose()  # its connections may be to a file that was set aside
        probe = copy.copy(self.tuner)
        probe.cache, self.reusing, self.timings = _EmptyTable(), reuse and not self.request.not_cacheable, {}
        configs = [each.native for each in candidates or self.to_sweep()]
        probe.prune_configs = lambda *args, **kwargs: list(configs)
        if candidates is not None:
            probe._bench = lambda *args, config, **kwargs: self.bench(config, precise)
        if not precise:  # no sooner, since FlagGems may have stored the timings
            self.before_timing = cache(
                lambda: self.compile_unless_alone(c for c in configs if c not in self.timings)
            )
        with (
            within(call=self),
            self.quick_timing(),
            self.resetting_on_error(as_winner(self.tuner.configs[0])),
        ):
            config = probe.cache.run(lambda: self._run(probe, *self.args, **self.kwargs))
        self.after_timing(as_winner(config))
        self.tuner.bench_time = getattr(probe, "bench_time", 0.0)
        self.counters = {name: value for name, value in vars(probe).items() if name in _COUNTERS}
        return self.chosen(config)

    def save(self, winner: Winner) -> None:
        if self.request.not_cacheable:
            return
        if self.timing_table and not self._is_key_shared:
            with within(call=None):
                self.guarded(self._save_timings)
        self.guarded(self._table_of_program().set, self.key, winner.native)

    def _save_timings(self) -> None:
        """In one transaction, since each commit waits for the disk. The first creates the table, outside it."""
        (first, timing), *others = self.timings.items()
        self.timing_table.set(first, tuple(timing))
        table = copy.copy(self.timing_table)
        table.model = copy.copy(self._model)
        with self._model.engine.begin() as table.model.engine:
            for config, timing in others:
                table.set(config, tuple(timing))

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        found = [self._rewritten(self.request.places[0], [(winner.native, {})])]
        by_table: dict[Place, list[tuple[Any, dict[str, float]]]] = {}
        for config, timing in self.timings.items():
            for place in self._timing_places(config):
                by_table.setdefault(place, []).append(
                    (config, dict(zip(("p50", "p20", "p80"), timing, strict=True)))
                )
        for place, results in by_table.items():
            with suppress(LookupError):  # the winners were imported without their timings
                found.append(self._rewritten(place, results))
        return found

    def _rewritten(self, place: Place, results: list[tuple[Any, dict[str, float]]]) -> tuple[Place, Files]:
        table, (old, *_) = unpack(hook_store.contents(place))
        key = {table.names[at]: old[at] for at in table.key_at}
        rows = []
        for config, timing in results:
            row = key | self._model.get_config_dict(config) | timing
            if set(row) != set(table.names):
                raise ValueError(
                    f"the new winner of {self.request.label} does not fit the columns of its table"
                )
            rows.append([_as_stored(row[column.name], column.type) for column in table.columns])
        return place, table.pack(sorted(rows))


def _as_stored(value: Any, column_type: str) -> Any:
    """The value as SQLite will return it. Otherwise `undo` would think that someone had changed the row."""
    if column_type in ("FLOAT", "DOUBLE"):
        return math.inf if math.isnan(value) else float(value)
    return int(value) if isinstance(value, bool) else value


def _database(url: Any) -> tuple[Cache, str]:
    """The cache and the file's name. FlagGems fixed them when it was imported."""
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        return Locations.resolve().cache("flaggems")._replace(unreachable="not an SQLite file"), "server"
    directory, file = os.path.split(absolute(url.database.removeprefix("file:")))
    if os.path.basename(directory) == "config_cache" and not getattr(library(), "FLAGGEMS_DB_URL", None):
        return Cache("flaggems", os.path.dirname(directory), "FlagGems"), file
    return Cache("flaggems", directory, "FLAGGEMS_DB_URL", file=file), file
