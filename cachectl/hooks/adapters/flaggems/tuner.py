"""FlagGems' `LibTuner` and its database."""

from __future__ import annotations

import copy
import hashlib
import math
import os
import sys
from contextlib import suppress
from typing import Any

from cachectl.entry import Files
from cachectl.formats.flaggems import CONFIG, TIMINGS
from cachectl.formats.flaggems_tables import dump_values, unpack
from cachectl.hooks import shelf, tuning
from cachectl.hooks.adapters.flaggems import Settled, library
from cachectl.hooks.adapters.triton.tuner import ConfigTuning, as_winner, key_of
from cachectl.hooks.patching import Hook
from cachectl.hooks.session import session, summary
from cachectl.hooks.tuner import Winner
from cachectl.hooks.work import Place, context, within
from cachectl.locations import Cache, Locations, absolute


def run(original: Hook, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`LibEntry` calls this once per kind of launch. Without one it is every launch, spared two queries."""
    if len(tuner.configs) > 1:
        if not isinstance(tuner.cache, Settled):  # from 5.3 a change of tuning mode assigns a new one
            tuner.cache = Settled(tuner.cache)
        key = key_of(tuner, args, kwargs)
        if key not in tuner.cache.winners:
            tuner.cache.winners[key] = tuning.settle(_TableTuning(tuner, key, args, kwargs, original)).native
    return original(tuner, *args, **kwargs)


def get_timing(original: Hook, table: Any, config: Any) -> Any:
    job = context.call
    if not isinstance(job, _TableTuning):
        return original(table, config)
    timing = job.guarded(original, table, config) if job.storing else None
    if timing:
        job.timings[config] = timing
    return timing


def set_timing(original: Hook, table: Any, config: Any, timing: Any) -> None:
    job = context.call
    if not isinstance(job, _TableTuning):
        original(table, config, timing)
        return
    job.timings[config] = timing
    if job.storing:
        job.guarded(original, table, config, timing)


class _Chosen(BaseException):
    """Stops `LibTuner.run` between choosing a winner and launching it."""


class _EmptyTable:
    def __contains__(self, key: Any) -> bool:
        return False

    def __setitem__(self, key: Any, config: Any) -> None:
        raise _Chosen(config)


class _TableTuning(ConfigTuning):
    def __init__(
        self, tuner: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Hook
    ) -> None:
        super().__init__(CONFIG, tuner, key, args, kwargs)
        self._run, self._table = run, tuner.cache.table
        self._model = self._table.model
        self.storing = False
        self._cache, self._file = _database(self._model.engine.url)
        self.work.places = [self._place(self._table.table_name)]

    def _place(self, table: str, config: Any = None) -> Place:
        """From 5.0 a table's name ends in a hash of its primary key's columns."""
        key = self._model.get_key_dict(self.key)
        columns = [*key, *(self._model.get_config_dict(config) if config else ())]
        if vars(sys.modules[type(self._model).__module__]).keys() & {"md5", "hashlib"}:
            table += "-" + hashlib.md5("".join(columns).encode(), usedforsecurity=False).hexdigest()
        values = [int(value) if isinstance(value, bool) else value for value in key.values()]
        return Place(self._cache, f"{self._file}/{table}/{dump_values(values)}")

    def traits(self) -> dict[str, Any]:
        """All that its keys know of the compiler and the GPU is in the file's name."""
        traits, gpu = super().traits(), self.work.gpu()
        release = ".".join(traits["producer"].split(".")[:2])
        return traits | {"producer": release, "target": gpu and gpu.name, "build": None, "toolchain": None}

    def guarded(self, query: Hook, *args: Any) -> Any:
        """To FlagGems a database that is read-only, full, busy or damaged is the end of the job."""
        from sqlalchemy.exc import SQLAlchemyError

        try:
            return query(*args)
        except SQLAlchemyError as error:
            if any(words in str(error) for words in ("readonly", "unable to open", "is full", "disk I/O")):
                session.cannot_write(error)
            elif "not a database" in str(error) or "malformed" in str(error):
                self.work.damage = "FlagGems' database is damaged"
            else:
                session.warn("database", f"FlagGems' database fails ({summary(error)}); the job goes on")
            return None

    def evidence(self) -> list[tuple[str, Place]]:
        places = (self._place(self.tuner.benchmark_table_name, config) for config in self.tuner.configs)
        return [(TIMINGS, place) for place in dict.fromkeys(places)]

    def load(self) -> Winner | None:
        config = self.guarded(self._table.get, self.key)
        # The candidate, if it is one, still has its `pre_hook`.
        return config and self.decode(as_winner(config).config)[0]

    def sweep(self, store: bool) -> Winner:
        if self.work.damage and store:
            self._model.engine.dispose()  # its connections are to the file that was set aside
        probe = copy.copy(self.tuner)
        probe.cache, self.storing = _EmptyTable(), store
        try:
            with within(call=self):
                self._run(probe, *self.args, **self.kwargs)
        except _Chosen as chosen:
            config = chosen.args[0]
        self.tuner.pre_hook(probe.nargs | self.kwargs | config.all_kwargs(), reset_only=True)
        self.tuner.configs_timings, self.tuner.bench_time = self.timings, getattr(probe, "bench_time", 0.0)
        winner = self.chosen(config)
        if store:
            self.guarded(self._table.set, self.key, winner.native)
        return winner

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        found = [self._rewritten(self.work.places[0], [(winner.native, {})])]
        by_table: dict[Place, list[tuple[Any, dict[str, float]]]] = {}
        for config, timing in self.timings.items():
            place = self._place(self.tuner.benchmark_table_name, config)
            by_table.setdefault(place, []).append(
                (config, dict(zip(("p50", "p20", "p80"), timing, strict=True)))
            )
        for place, results in by_table.items():
            with suppress(LookupError):  # the winners were imported without their timings
                found.append(self._rewritten(place, results))
        return found

    def _rewritten(self, place: Place, results: list[tuple[Any, dict[str, float]]]) -> tuple[Place, Files]:
        table, (old, *_) = unpack(shelf.contents(place))
        key = {table.names[at]: old[at] for at in table.key_at}
        rows = []
        for config, timing in results:
            row = key | self._model.get_config_dict(config) | timing
            if set(row) != set(table.names):
                raise ValueError(f"the new winner of {self.work.label} does not fit the columns of its table")
            rows.append([_as_stored(row[column.name], column.type) for column in table.columns])
        return place, table.pack(sorted(rows))


def _as_stored(value: Any, column_type: str) -> Any:
    """As SQLite will give it back, or `undo` would take the row for someone else's later change."""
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
