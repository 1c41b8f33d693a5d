"""Triton's `Autotuner`."""

from __future__ import annotations

import copy
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager

from cachectl.hooks.adapters.triton import STORED_BY_HOOKS
from cachectl.hooks.adapters.triton.config_tuning import (
    ConfigTuning,
    as_winner,
    describe_tuning,
    digest_of_configs,
    key_of,
    named_arguments,
    screened_key,
)
from cachectl.hooks.adapters.triton.kernels import TUNING_PATH, place, require_file_cache
from cachectl.hooks.distributed import collectives_so_far, has_peers
from cachectl.hooks.explain import SOURCE_CHANGED, Cause
from cachectl.hooks.explain.texts import stable_repr
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook, protected
from cachectl.hooks.serve import hook_store
from cachectl.hooks.serve.context import within
from cachectl.hooks.serve.probes import Probe, ask_for
from cachectl.hooks.serve.request import Place
from cachectl.hooks.serve.tuning import Winner
from cachectl.hooks.serve.winners import serve_tuning
from cachectl.hooks.session import session
from cachectl.model.entry import File, Files


def record_every_key(tuner: Any) -> None:
    """With one config the tuner never looks anything up, so only its launches show which keys it meets."""
    from cachectl.hooks.replay.recording import record_winner

    seen = set()

    def record_and_run(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if "record" not in session.settings.modes:
            vars(tuner).pop("run", None)
        elif (key := key_of(tuner, args, kwargs)) not in seen:
            seen.add(key)
            request, name = describe_tuning("triton-autotune", tuner, key)
            winner = as_winner(tuner.configs[0])
            record_winner(request, name, winner, winner.record)
        return original(*args, **kwargs)

    tuner.run = protected(type(tuner).run.__get__(tuner), record_and_run)


def check_disk_cache(original: Hook, tuner: Any, key: Any, configs: Any, sweep: Callable[[], None]) -> bool:
    require_file_cache()
    job = _DiskTuning(tuner, key, configs, sweep, original)
    winner = serve_tuning(job)
    tuner.cache[key] = winner.native
    job.leave_as_after_a_sweep(winner)
    return not job.timings


class _DiskTuning(ConfigTuning):
    def __init__(self, tuner: Any, key: Any, configs: Any, sweep: Any, check_disk: Hook) -> None:
        # `run` passes the launch's arguments on only in this closure.
        cells = dict(zip(sweep.__code__.co_freevars, sweep.__closure__, strict=True))
        super().__init__(
            "triton-autotune", tuner, key, cells["args"].cell_contents, cells["kwargs"].cell_contents
        )
        self._configs, self._sweep = list(configs), as_framework_call(sweep)
        self._collectives = collectives_so_far()
        self._reader = copy.copy(tuner)  # other threads must not see a winner before it has been checked
        self._reader.cache = {}
        self._is_refused = _is_refused(key, configs)
        self._is_stored_by_hooks = self._is_refused or getattr(tuner, STORED_BY_HOOKS, False)
        self._key_on_disk = self._substitute_key() if self._is_refused else key
        # The job's callbacks may run collectives only in a group, so a lone process's tuning does not show that.
        if self._is_stored_by_hooks and any(self._callbacks()) and has_peers():
            self._key_on_disk = (*self._key_on_disk, "in a process group")
        self._check_disk = partial(
            check_disk, self._reader, self._key_on_disk, [] if self._is_refused else configs
        )
        if os.environ.get("TRITON_CACHE_AUTOTUNING") and not triton.knobs.autotuning.cache:
            self.request.not_cacheable = self.request.not_cacheable or "TRITON_CACHE_AUTOTUNING is off"
        if not self.request.not_cacheable:
            self._path: str = ask_for(TUNING_PATH, partial(self._check_disk, self._sweep))
            self.request.places = [place(os.path.dirname(self._path))]

    def _callbacks(self) -> list[Any]:
        tuner = self.tuner
        around = [
            tuner.user_defined_pre_hook and tuner.pre_hook,
            tuner.user_defined_post_hook and tuner.post_hook,
        ]
        return [*around, tuner._do_bench, *(config.pre_hook for config in self._configs)]

    def _substitute_key(self) -> tuple[str, ...]:
        """A key for a tuning that Triton refuses to store. Only the hooks compute it and read its record."""
        from cachectl.hooks.serve.callbacks import digest_of_callbacks

        shapes = [
            getattr(value, "shape", None)
            for value in named_arguments(self.tuner, self.args, self.kwargs).values()
        ]
        sizes = [[int(size) for size in shape] for shape in shapes if isinstance(shape, tuple | list)]
        if sizes:  # so that a tuning for other shapes does not count as a version of this one
            self.request.call, self.request.arguments = (
                f"{text}, shapes={sizes}".removeprefix(", ")
                for text in (self.request.call, self.request.arguments)
            )
        callbacks = digest_of_callbacks(self._callbacks())
        return "cachectl", stable_repr(self.key), str(sizes), callbacks, digest_of_configs(self._configs)

    def key_without_source(self) -> object:
        traits = self.compiler_traits()
        return traits["toolchain"], stable_repr(self._key_on_disk), digest_of_configs(self._configs)

    def candidates(self) -> Iterable[Any]:
        own = set(map(id, self.tuner.configs))  # pruning may make new ones
        return [*self.tuner.configs, *(config for config in self._configs if id(config) not in own)]

    def load(self) -> Winner | None:
        if self._is_refused:
            return self._load_by_position()
        probe = Probe()  # Triton would sweep if it found nothing
        with within(call=self.request.places[0]):
            if probe.run(partial(self._check_disk, partial(probe.stop, False))) is False:
                return None
        own = {config: config for config in self._configs}  # the program's objects, for copies read from disk
        self.stored_timings = {own.get(c, c): timing for c, timing in self._reader.configs_timings.items()}
        config = self._reader.cache[self._key_on_disk]
        if config not in own:  # Triton's key leaves some fields out, such as `ir_override`
            self.request.outdated = Cause(SOURCE_CHANGED, "the list of configs differs", self.stored_entry)
        return as_winner(own.get(config, config), self.stored_timings[config])

    def _load_by_position(self) -> Winner | None:
        """The key covers the list of configs, so each stored timing names its config by its place there."""
        if self.stored_entry is None:
            return None
        document = json.loads(hook_store.contents(self.request.places[0])[os.path.basename(self._path)].data)
        rows = zip(document["positions"], document["configs_timings"], strict=True)
        self.stored_timings = {self._configs[position]: timing for position, (_, timing) in rows}
        config = min(self.stored_timings, key=self.stored_timings.__getitem__)
        return as_winner(config, self.stored_timings[config])

    def to_sweep(self) -> list[Winner]:
        return list(map(as_winner, self._configs))

    def sweep(self, candidates: list[Winner] | None, *, reuse: bool, precise: bool = False) -> Winner:
        # Bypass `check_disk_cache`. In a read-only cache a damaged file stays, and it would load that.
        if not precise:
            self.compile_unless_alone([each.native for each in candidates] if candidates else self._configs)
        if candidates is None:
            with self.quick_timing():
                self._sweep()
            self.timings = self.tuner.configs_timings
            return self.chosen(self.tuner.cache[self.key])
        started = time.monotonic()
        with self.quick_timing(), self.resetting_on_error(candidates[0]):
            self.timings = {each.native: self.bench(each.native, precise) for each in candidates}
        self.tuner.bench_time = time.monotonic() - started
        winner = self.chosen(min(self.timings, key=self.timings.__getitem__))
        self.after_timing(winner)
        return winner

    def save(self, winner: Winner) -> None:
        if self.request.places and self._is_stored_by_hooks and self._has_needed_other_ranks():
            # A rank with a hit would skip the sweep, and leave the ranks that miss waiting.
            self.request.not_cacheable = "its sweep needs other ranks"
        elif self.request.places:
            with session.warn_on_failure():
                manager = (triton.knobs.cache.manager_class or FileCacheManager)(self.request.places[0].key)
                manager.put(self._document(winner), os.path.basename(self._path), binary=False)

    def _has_needed_other_ranks(self) -> bool:
        from cachectl.hooks.serve.locking import is_built_in_step

        return collectives_so_far() != self._collectives or is_built_in_step(self.request)

    def _document(self, winner: Winner) -> str:
        """Triton stores no winner: it takes the least timing, and of equal ones the first."""
        won = self.timings[winner.native]
        rows = [(config, won if timing < won else timing) for config, timing in self.timings.items()]
        if min(rows, key=lambda row: row[1])[0] is not winner.native:
            rows.sort(key=lambda row: row[0] is not winner.native)
        key = screened_key(self.key, self.request.public)  # Triton never reads it back
        if not self._is_refused:
            return json.dumps(
                {"key": key, "configs_timings": [(vars(config), timing) for config, timing in rows]}
            )
        places = {id(config): position for position, config in enumerate(self._configs)}
        records = [
            (self.record_of(winner) if c is winner.native else as_winner(c).record, t) for c, t in rows
        ]
        return json.dumps(
            {"key": key, "configs_timings": records, "positions": [places[id(c)] for c, _ in rows]}
        )

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        return [
            (self.request.places[0], {os.path.basename(self._path): File.of(self._document(winner).encode())})
        ]


def _is_refused(key: Any, configs: Any) -> bool:
    """Whether Triton would not store the tuning, or would crash on a value that JSON cannot hold."""
    if key and not any(config.pre_hook for config in configs):
        with suppress(TypeError, ValueError):
            json.dumps(key)
            return not all(triton.Config(**json.loads(json.dumps(vars(each)))) == each for each in configs)
    return True
