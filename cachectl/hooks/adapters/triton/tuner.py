"""Triton's `Autotuner`."""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import triton
from triton.runtime import JITFunction
from triton.runtime.cache import FileCacheManager

from cachectl.entry import File, Files, measured
from cachectl.formats.common.values import flat_config, join_values
from cachectl.hooks.adapters.triton.kernels import (
    Located,
    compiler,
    current_gpu,
    describe,
    mark_needed,
    place,
    require_file_cache,
)
from cachectl.hooks.patching import Hook, as_framework_call, protected
from cachectl.hooks.replay.recording import record_winner
from cachectl.hooks.request import reasons
from cachectl.hooks.request.cause import Cause
from cachectl.hooks.request.compile_call import CacheMiss
from cachectl.hooks.request.context import within
from cachectl.hooks.request.definitions import closure_text
from cachectl.hooks.request.request import Place, Request
from cachectl.hooks.request.texts import as_json, short_hash
from cachectl.hooks.request.tuning import (
    OCCURRENCE,
    RecordName,
    Tuning,
    Winner,
    find_candidate,
    record_key,
    with_occurrence,
)
from cachectl.hooks.serving import serve_tuning
from cachectl.hooks.session import session

_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}


def record_every_key(tuner: Any) -> None:
    """With one config the tuner never looks anything up, so only its launches show which keys it meets."""
    seen = set()

    def record_and_run(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if "record" not in session.settings.modes:
            vars(tuner).pop("run", None)
        elif (key := key_of(tuner, args, kwargs)) not in seen:
            seen.add(key)
            request, name = _describe("triton-autotune", tuner, key)
            winner = as_winner(tuner.configs[0])
            record_winner(request, name, winner, winner.record)
        return original(*args, **kwargs)

    tuner.run = protected(type(tuner).run.__get__(tuner), record_and_run)


def check_disk_cache(original: Hook, tuner: Any, key: Any, configs: Any, sweep: Callable[[], None]) -> bool:
    require_file_cache()
    job = _DiskTuning(tuner, key, configs, sweep, original)
    winner = serve_tuning(job)
    tuner.cache[key] = winner.native
    job.show_timings(winner)
    return not job.timings


def name_of(tuner: Any) -> str:
    names = (getattr(each, "__name__", None) for each in (tuner, getattr(tuner, "base_fn", None), tuner.fn))
    return str(next(filter(None, names)))


def _describe(kind: str, tuner: Any, key: Any) -> tuple[Request, RecordName]:
    function = tuner.fn
    while not isinstance(function, JITFunction):
        function = function.fn
    request = Request(kind, name_of(tuner), arguments=join_values(as_json(key)), gpu=current_gpu)
    describe(request, function)
    short = f"{tuner.fn.__module__}::{name_of(tuner)}"
    candidates = short_hash(*map(str, tuner.configs))
    return request, RecordName.of(
        request.kernel, short, record_key(key), candidates, closure_text(function.fn)
    )


def named_arguments(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    return {name: value for name, value in given.items() if name in tuner.arg_names}


def key_of(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    named = named_arguments(tuner, args, kwargs)
    if hasattr(tuner, "get_key"):
        return tuple(tuner.get_key(named))
    dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return (*(named[name] for name in tuner.keys if name in named), *dtypes)


def as_winner(config: Any, timing: Any = None) -> Winner:
    record = {"kwargs": config.kwargs, **{name: getattr(config, name, None) for name in _OPTIONS}}
    record |= {
        name: v for name, v in vars(config).items() if v is not None and name not in (*record, "pre_hook")
    }
    return Winner(as_json(record), median(timing), config)


def median(timing: Any) -> float | None:
    return measured(timing[0] if isinstance(timing, list | tuple) else timing)


class ConfigTuning(Tuning):
    """What Triton's tuner and FlagGems' subclass of it have in common."""

    def __init__(
        self, kind: str, tuner: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.tuner, self.key, self.args, self.kwargs = tuner, key, args, kwargs
        self.timings: dict[Any, Any] = {}  # of this process's sweep
        self.stored_timings: dict[Any, Any] = {}
        self.request, self.name = _describe(kind, tuner, key)
        self.signature = self.request.arguments
        source_traits = self.request.source_traits
        self.request.source_traits = lambda: source_traits() | {"candidates": self.name.candidates}
        self.request.compiler_traits = self.compiler_traits

    def compiler_traits(self) -> dict[str, Any]:
        return compiler(None)

    def candidates(self) -> Iterable[Any]:
        return list(self.tuner.configs)

    def chosen(self, config: Any) -> Winner:
        """The framework's choice, unless it failed and another did not: `min` lets a NaN win."""
        timed = [
            as_winner(each, timing) for each, timing in self.timings.items() if median(timing) is not None
        ]
        winner = as_winner(config, self.timings.get(config))
        if winner.latency_ms is None and config in self.timings:
            return min(timed, key=lambda each: each.latency_ms or 0, default=winner)
        return winner

    def time_again(self, stored: Winner) -> Winner | None:
        timed = (as_winner(config, timing) for config, timing in self.timings.items())
        return next((winner for winner in timed if winner.config == stored.config), None)

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        wanted, candidates = flat_config(_OPTIONS) | config, list(map(as_winner, self.candidates()))
        if found := find_candidate(candidates, wanted):
            return found, True
        # Older records lack the fields beyond `_OPTIONS`, and `ir_override` is a path, which a move changes.
        wanted = {name: value for name, value in wanted.items() if name not in ("ir_override", OCCURRENCE)}
        alike = [each for each in candidates if _basic_config(each) == wanted]
        if "ir_override" in config:
            file = os.path.basename(config["ir_override"])
            alike = [each for each in alike if os.path.basename(each.record.get("ir_override", "")) == file]
        if alike:
            return alike[0], True
        options = {name: wanted.pop(name) for name in _OPTIONS if name in wanted}
        return as_winner(triton.Config(wanted, **options)), False

    def record_of(self, winner: Winner) -> dict[str, Any]:
        return with_occurrence(
            map(as_winner, self.candidates()), winner, lambda config: config is winner.native
        )

    def show_timings(self, winner: Winner) -> None:
        """Set the attributes that programs read after a sweep. Unknown timings are infinite, the duration 0."""
        won = [math.nan if winner.latency_ms is None else winner.latency_ms] * 3
        others = {config: [math.inf] * 3 for config in self.candidates() if config is not winner.native}
        self.tuner.configs_timings = self.timings or self.stored_timings or {winner.native: won} | others
        vars(self.tuner).setdefault("bench_time", 0.0)

    def prepare(self, winner: Winner) -> Winner:
        config, run = winner.native, self.tuner.fn.run

        def compile_and_load() -> Any:
            keywords = self.kwargs | config.all_kwargs()
            if config.pre_hook:  # it may shape the arguments, such as a tensor descriptor's block
                config.pre_hook(dict(zip(self.tuner.arg_names, self.args, strict=False)) | keywords)
            kernel = run(*self.args, **keywords | {"warmup": True})
            kernel = kernel.result() if hasattr(kernel, "result") else kernel  # an asynchronous compile
            if isinstance(kernel, triton.compiler.CompiledKernel):
                kernel.run  # noqa: B018  this loads it, which fails if it needs too much shared memory
                mark_needed(kernel)

        as_framework_call(compile_and_load)()
        return winner


class _DiskTuning(ConfigTuning):
    def __init__(self, tuner: Any, key: Any, configs: Any, sweep: Any, check_disk: Hook) -> None:
        # `run` passes the launch's arguments on only in this closure.
        cells = dict(zip(sweep.__code__.co_freevars, sweep.__closure__, strict=True))
        super().__init__(
            "triton-autotune", tuner, key, cells["args"].cell_contents, cells["kwargs"].cell_contents
        )
        self._configs, self._sweep = configs, as_framework_call(sweep)
        self._reader = copy.copy(tuner)  # other threads must not see a winner before it has been checked
        self._reader.cache = {}
        self._check_disk = partial(check_disk, self._reader, key, configs)
        self.request.not_cacheable = _why_not_stored(key, configs)
        if not self.request.not_cacheable:
            try:
                with within(call=Located):
                    self._check_disk(self._sweep)
            except Located as located:
                self._path: str = located.args[0]
            self.request.places = [place(os.path.dirname(self._path))]

    def candidates(self) -> Iterable[Any]:
        own = set(map(id, self.tuner.configs))
        return [
            *self.tuner.configs,
            *(c for c in self._configs if id(c) not in own),
        ]  # pruning may make new ones

    def load(self) -> Winner | None:
        try:
            self._check_disk(_stop)
        except CacheMiss:
            return None
        own = {config: config for config in self._configs}  # the program's objects, for copies read from disk
        self.stored_timings = {own.get(c, c): timing for c, timing in self._reader.configs_timings.items()}
        config = self._reader.cache[self.key]
        if config not in own:  # Triton's key leaves some fields out, such as `ir_override`
            self.request.outdated = Cause(
                reasons.SOURCE_CHANGED, "the list of configs differs", self.stored_entry
            )
        return as_winner(own.get(config, config), self.stored_timings[config])

    def sweep(self, store: bool) -> Winner:
        # Bypass `check_disk_cache`. In a read-only cache a damaged file stays, and it would load that.
        self._sweep()
        self.timings = self.tuner.configs_timings
        winner = self.chosen(self.tuner.cache[self.key])
        if store and self.request.places:
            with session.warn_on_failure():
                manager = (triton.knobs.cache.manager_class or FileCacheManager)(self.request.places[0].key)
                manager.put(self._document(winner), os.path.basename(self._path), binary=False)
        return winner

    def _document(self, winner: Winner) -> str:
        """Triton stores no winner: it takes the least timing, and of equal ones the first."""
        won = self.timings[winner.native]
        rows = [(vars(c), won if t < won else t) for c, t in self.timings.items()]
        if min(rows, key=lambda row: row[1])[0] is not vars(winner.native):
            rows.sort(key=lambda row: row[0] is not vars(winner.native))
        return json.dumps({"key": self.key, "configs_timings": rows})

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        return [
            (self.request.places[0], {os.path.basename(self._path): File.of(self._document(winner).encode())})
        ]


def _basic_config(winner: Winner) -> dict[str, Any]:
    return flat_config({name: winner.record[name] for name in ("kwargs", *_OPTIONS)})


def _stop() -> None:
    raise CacheMiss


def _why_not_stored(key: Any, configs: Any) -> str | None:
    if os.environ.get("TRITON_CACHE_AUTOTUNING") and not triton.knobs.autotuning.cache:
        return "TRITON_CACHE_AUTOTUNING is off"
    if not key:
        return "its key is empty"
    if any(config.pre_hook for config in configs):
        return "a config has a pre_hook"
    with suppress(TypeError, ValueError):
        json.dumps(key)
        if all(triton.Config(**json.loads(json.dumps(vars(config)))) == config for config in configs):
            return None
    return "its key or a config holds a value that JSON cannot"
