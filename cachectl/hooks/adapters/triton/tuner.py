"""Triton's `Autotuner`."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import triton
from triton.runtime import JITFunction
from triton.runtime.cache import FileCacheManager

from cachectl.entry import File, Files, measured
from cachectl.formats.base import flat_config, join_values
from cachectl.hooks import compiling, recording, tracking, tuning
from cachectl.hooks.adapters.triton.kernels import Located, compiler, current_gpu, place, require_file_cache
from cachectl.hooks.patching import Hook, protected, theirs
from cachectl.hooks.session import session
from cachectl.hooks.tuner import Tuning, Winner, record_key
from cachectl.hooks.work import Place, Work, as_json, short_hash, within

_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "maxnreg": None}


def record_every_key(tuner: Any) -> None:
    """With one config the tuner never looks anything up, so only its launches show which keys it meets."""
    seen = set()

    def record_and_run(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if "record" not in session.settings.modes:
            vars(tuner).pop("run", None)
        elif (key := key_of(tuner, args, kwargs)) not in seen:
            seen.add(key)
            work = Work("triton-autotune", name_of(tuner), name_of(tuner), join_values(key), gpu=current_gpu)
            recording.record(work, kernel_id(tuner), record_key(key), as_winner(tuner.configs[0]))
        return original(*args, **kwargs)

    tuner.run = protected(type(tuner).run.__get__(tuner), record_and_run)


def check_disk_cache(original: Hook, tuner: Any, key: Any, configs: Any, sweep: Callable[[], None]) -> bool:
    require_file_cache()
    job = _DiskTuning(tuner, key, configs, sweep, original)
    winner = tuning.settle(job)
    tuner.cache[key] = winner.native
    vars(tuner).setdefault("configs_timings", {})
    return not job.timings


def name_of(tuner: Any) -> str:
    names = (getattr(each, "__name__", None) for each in (tuner, getattr(tuner, "base_fn", None), tuner.fn))
    return str(next(filter(None, names)))


def kernel_id(tuner: Any) -> str:
    return f"{tuner.fn.__module__}::{name_of(tuner)}"


def key_of(tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    named = {name: value for name, value in given.items() if name in tuner.arg_names}
    if hasattr(tuner, "get_key"):
        return tuple(tuner.get_key(named))
    dtypes = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return (*(named[name] for name in tuner.keys if name in named), *dtypes)


def as_winner(config: Any, timing: Any = None) -> Winner:
    record = {"kwargs": config.kwargs, **{name: getattr(config, name, None) for name in _OPTIONS}}
    return Winner(as_json(record), median(timing), config)


def median(timing: Any) -> float | None:
    return measured(timing[0] if isinstance(timing, list | tuple) else timing)


class ConfigTuning(Tuning):
    """What Triton's tuner and FlagGems' subclass of it have in common."""

    def __init__(
        self, kind: str, tuner: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.tuner, self.key, self.args, self.kwargs = tuner, key, args, kwargs
        self.timings: dict[Any, Any] = {}
        self.kernel_id, self.record_key = kernel_id(tuner), record_key(key)
        self.signature = join_values(as_json(key))
        self.work = Work(
            kind, name_of(tuner), name_of(tuner), self.signature, gpu=current_gpu, traits=self.traits
        )

    def traits(self) -> dict[str, Any]:
        function = self.tuner.fn
        while not isinstance(function, JITFunction):
            function = function.fn
        candidates = short_hash(*map(str, self.tuner.configs))
        return compiler(None) | {"source": short_hash(function.cache_key), "candidates": candidates}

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
        wanted = flat_config(_OPTIONS) | config
        wanted.pop("ir_override", None)
        for candidate in map(as_winner, self.candidates()):
            if candidate.config == wanted:
                return candidate, True
        options = {name: wanted.pop(name) for name in _OPTIONS if name in wanted}
        return as_winner(triton.Config(wanted, **options)), False

    def prepare(self, winner: Winner) -> Winner:
        config, run = winner.native, self.tuner.fn.run

        def compile_and_load() -> Any:
            keywords = self.kwargs | config.all_kwargs()
            if config.pre_hook:  # it may shape the arguments, such as a tensor descriptor's block
                config.pre_hook(dict(zip(self.tuner.arg_names, self.args, strict=False)) | keywords)
            kernel = run(*self.args, **keywords | {"warmup": True})
            if isinstance(kernel, triton.compiler.CompiledKernel):
                kernel.run  # noqa: B018  loading is where too much shared memory shows
                tracking.needed(kernel)

        theirs(compile_and_load)()
        return winner


class _DiskTuning(ConfigTuning):
    def __init__(self, tuner: Any, key: Any, configs: Any, sweep: Any, check_disk: Hook) -> None:
        # `run` passes the launch's arguments on only in this closure.
        cells = dict(zip(sweep.__code__.co_freevars, sweep.__closure__, strict=True))
        super().__init__(
            "triton-autotune", tuner, key, cells["args"].cell_contents, cells["kwargs"].cell_contents
        )
        self._configs, self._sweep = configs, theirs(sweep)
        self._reader = copy.copy(tuner)  # what it loads must not reach other threads before it is settled
        self._reader.cache = {}
        self._check_disk = partial(check_disk, self._reader, key, configs)
        self.work.not_cacheable = _why_not_stored(key, configs)
        if not self.work.not_cacheable:
            try:
                with within(call=Located):
                    self._check_disk(self._sweep)
            except Located as located:
                self._path: str = located.args[0]
            self.work.places = [place(os.path.dirname(self._path))]

    def candidates(self) -> Iterable[Any]:
        return [*self._configs, *self.tuner.configs]  # pruning may make new ones

    def load(self) -> Winner | None:
        try:
            self._check_disk(_stop)
        except compiling.Absent:
            return None
        config, self.tuner.configs_timings = self._reader.cache[self.key], self._reader.configs_timings
        return as_winner(config, self._reader.configs_timings[config])

    def sweep(self, store: bool) -> Winner:
        # Not `check_disk_cache`, which would serve a damaged file that a read-only cache cannot be rid of.
        self._sweep()
        self.timings = self.tuner.configs_timings
        winner = self.chosen(self.tuner.cache[self.key])
        if store and self.work.places:
            with session.bookkeeping():
                manager = (triton.knobs.cache.manager_class or FileCacheManager)(self.work.places[0].key)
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
            (self.work.places[0], {os.path.basename(self._path): File.of(self._document(winner).encode())})
        ]


def _stop() -> None:
    raise compiling.Absent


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
