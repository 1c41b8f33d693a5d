"""tilelang's `AutoTuner`."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cachectl.formats.recorded.format import LATENCY, REFERENCE
from cachectl.formats.tilelang import TUNING
from cachectl.hooks.adapters.tilelang import module
from cachectl.hooks.adapters.tilelang.kernels import Call, compiler, withhold_candidate
from cachectl.hooks.adapters.tilelang.places import is_stored, places
from cachectl.hooks.adapters.tilelang.programs import (
    ATTRIBUTE,
    Program,
    code_changing_callback,
    other_build,
    program_of,
)
from cachectl.hooks.adapters.tilelang.sweep import (
    CALLBACKS,
    SweptTuning,
    as_arguments,
    as_winner,
    callbacks_of,
    with_result,
)
from cachectl.hooks.explain import SOURCE_CHANGED, UNPROVED, Cause
from cachectl.hooks.explain.arguments import as_json
from cachectl.hooks.explain.texts import short_hash, stable_repr
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import gpu, tracking
from cachectl.hooks.serve.context import within
from cachectl.hooks.serve.probes import Probe, ask_for
from cachectl.hooks.serve.request import Place
from cachectl.hooks.serve.serving import changed_source
from cachectl.hooks.serve.tuning import (
    RecordName,
    Winner,
    find_candidate,
    program_id_of,
    result_or_error,
    with_occurrence,
)
from cachectl.hooks.serve.winners import serve_tuning
from cachectl.hooks.session import session, summary
from cachectl.machine import Gpu
from cachectl.model.entry import PROGRAM_ID, Entry, File, Files
from cachectl.util.filesystem import can_create
from cachectl.util.scratch import scratch_directory

# By key, the program whose library this process has loaded from a stored tuning. The loader caches by path.
_loaded: dict[str, str] = {}


def run_tuner(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    job = _TilelangTuning(
        tuner, lambda probe, **changed: original(probe, *args, **kwargs | _given(changed, kwargs))
    )
    if job.is_given_a_config:
        result = original(tuner, *args, **kwargs)
        tracking.record_needed(result.kernel)
        return result
    key = job.key
    result = tuner._memory_cache.get(key) if job.request.id else None
    if result is None or not job.still_gives(result):
        result = serve_tuning(job).native
        if job.request.id and "replay" not in session.settings.modes:
            tuner._memory_cache[key] = tuner._memory_cache[job.key] = result
    return result


# Stands in for the kernel, so that a key depends on everything but the kernel's source.
def _no_kernel() -> None:
    pass


def _gpu_to_tune_on() -> Gpu | None:
    """Unlike a compile, a tuning may start CUDA, since it is about to launch."""
    cuda = sys.modules["torch"].cuda
    return gpu.describe(cuda) if cuda.is_initialized() or cuda.is_available() else None


def _given(changed: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Only options that the program gave are changed, since older releases lack some."""
    return {name: value for name, value in changed.items() if name in kwargs}


class _TilelangTuning(SweptTuning):
    """Runs copies of the program's tuner, each with the parts of `run` that it must not do taken out."""

    def __init__(self, tuner: Any, run: Callable[..., Any]) -> None:
        super().__init__(tuner, run)
        self._programs: dict[str, Program] = {}  # by config
        self._program: Program | None = None  # the winner's
        self._key_parts = self._find_key_parts()
        self._own_key: Any = as_framework_call(tuner.generate_cache_key)(*self._key_parts)
        self._callbacks: str | None = None  # their digest, if they keep tilelang from storing the tuning
        if self._own_key is None:
            # Without readable source, or with arguments that JSON cannot hold, the tuning runs unstored.
            with suppress(TypeError, ValueError, OSError):
                self._callbacks = callbacks_of(tuner)
                self._own_key = self._key_with()
        args, keywords = tuner._kernel_parameters or ((), ())
        self._call = call = Call.of(tuner.fn, _readable(args), {k: _readable(v) for k, v in keywords})
        given = call.named()
        self.is_given_a_config = not tuner.configs or any(
            name in tuner.configs[0] for name in Call(call.function, args, dict(keywords)).named()
        )
        self.checked = not tuner.profile_args.skip_check
        self.request = request = call.request(TUNING, "main")
        record_key = json.dumps([f"{name}={stable_repr(given[name])}" for name in sorted(given)])
        short_id = f"{request.kernel.module}::{request.kernel.qualname}"
        self.name = RecordName.of(request, short_id, record_key, short_hash(as_json(tuner.configs)))
        request.gpu, request.find_outdated = _gpu_to_tune_on, self._find_outdated
        request.program_id, request.source_traits = self._program_id, self._traits
        request.compiler_traits = partial(compiler, tuner.compile_args.target)
        request.not_cacheable = self._why_not_stored()
        if not (request.not_cacheable or self.is_given_a_config):
            others = self._other_keys()
            stored = (key for key in others if is_stored("autotuner", key))
            request.places = places("autotuner", next(stored, self._own_key))
            request.other_keys = [places("autotuner", key)[0].key for key in others]

    @property
    def key(self) -> Any:
        """tilelang's key, unless the tuning lies under its program's, or under another spelling of `out_idx`."""
        return os.path.basename(self.request.places[0].key) if self.request.places else self._own_key

    def _find_key_parts(self) -> tuple[Any, ...]:
        probe, tuner = Probe(), copy.copy(self._tuner)
        tuner.generate_cache_key = lambda *parts: probe.stop(parts)
        parts = probe.run(partial(self._run, tuner))
        if type(parts) is not tuple:
            raise NotImplementedError("AutoTuner.run made no key")
        self._tuner.configs = tuner.configs  # `run` has called it, if it was a function
        return parts

    def _key_with(self, **changed: Any) -> str:
        """The key of a tuner with other attributes. tilelang gives none to one with callbacks, so the hooks do."""
        probe = copy.copy(self._tuner)
        vars(probe).update(changed)
        if self._callbacks:
            probe.profile_args = dataclasses.replace(probe.profile_args, **dict.fromkeys(CALLBACKS))
        key: str = type(probe).generate_cache_key(probe, *self._key_parts)
        return hashlib.sha256(f"{key} {self._callbacks}".encode()).hexdigest() if self._callbacks else key

    def _other_keys(self) -> list[str]:
        """The keys for the other spellings of `out_idx`. None are needed if tilelang's own key is stored."""

        def key_with(out_idx: Any) -> str:
            return self._key_with(compile_args=dataclasses.replace(self._tuner.compile_args, out_idx=out_idx))

        out_idx = self._tuner.compile_args.out_idx
        if type(out_idx) is not list or is_stored("autotuner", self.key) or key_with(None) == self.key:
            return []
        program = self._trace(self._tuner.configs[0])
        return list(map(key_with, program.other_spellings(out_idx) if isinstance(program, Program) else ()))

    def key_without_source(self) -> object:
        return self._key_with(fn=_no_kernel), os.path.dirname(self.request.places[0].key)

    def candidate_programs(self) -> list[str | None]:
        return [getattr(self._trace(config), "digest", None) for config in self._tuner.configs]

    def _why_not_stored(self) -> str | None:
        env = module().env
        if not env.is_cache_enabled() or env.is_autotune_cache_disabled():
            return "tilelang's disk cache is off"
        if self._tuner.compile_args.execution_backend == "torch":
            return "the torch backend saves nothing"
        if problem := code_changing_callback():
            return problem
        if self.key is None:
            return "tilelang cannot make a key of its arguments, configs and source"
        return None

    def _traits(self) -> dict[str, Any]:
        candidates = {"candidates": self.name.candidates}
        return self._call.traits() | candidates | (self._program.traits() if self._program else {})

    def _trace(self, config: dict[str, Any]) -> Program | Exception:
        """The program that the source gives now for this config, without compiling it."""

        def trace() -> Program:
            found = ask_for(self._call.function, lambda: self._compile_config(None, **as_arguments(config)))
            return found if isinstance(found, Program) else program_of(found)

        if repr(config) not in self._programs:
            if isinstance(program := result_or_error(trace), Exception):
                return program
            self._programs[repr(config)] = program
        return self._programs[repr(config)]

    def still_gives(self, result: Any) -> bool:
        """Whether the source still gives a result that is in tilelang's memory. A notebook may have edited it."""
        now = self._trace(self.decode(as_json(result.config))[0].native)
        return isinstance(now, Program) and now.digest == program_of(result.kernel).digest

    def _program_id(self) -> str | None:
        return program_id_of(self._tuner.configs, lambda config: getattr(self._trace(config), "id", None))

    def _find_outdated(self, entry: Entry, files: Files) -> Cause | None:
        if cause := other_build(entry):
            return cause
        if entry.config is None or "function.pkl" not in files:
            return Cause(UNPROVED, "the stored entry does not hold its program", entry)
        now = self._trace(self.decode(entry.config)[0].native)
        if isinstance(now, Exception):
            return Cause(SOURCE_CHANGED, f"its winner no longer builds ({summary(now)})", entry)
        self._program = now
        if problem := now.why_unprovable():
            return Cause(UNPROVED, problem, entry)
        if now.headers and not entry.fact("headers"):
            return Cause(UNPROVED, "the stored entry has no record of its headers", entry)
        # The files hold the traced function, and only the facts know its headers.
        is_same = entry.fact("program") == now.digest or (
            not entry.fact("headers") and _digest_in(files["function.pkl"].data) == now.digest
        )
        options = entry.fact("options")
        if is_same and (options is None or now.options in (None, options)):
            return None
        return changed_source(self.request, entry)

    def _compile_config(self, sweep: Any, /, **config: Any) -> Any:
        """Runs on the tuner's threads, which inherit no context."""
        tuner = self._tuner
        call = self._call._replace(
            kwargs=self._call.kwargs | {k: v for k, v in config.items() if k[:2] != "__"}
        )
        with within(sweep=sweep, call=call):
            if compile_config := tuner.jit_compile or getattr(tuner, "_default_compile", None):
                kernel = compile_config(**config)
            else:
                kernel = tuner.compile_args.compile_program(tuner.fn(**config))
        withhold_candidate(kernel)
        return kernel

    def load(self) -> Winner | None:
        entry, digest = self.stored_entry, self._program and self._program.digest
        if entry and entry.config and digest and _loaded.setdefault(self.key, digest) != digest:
            # Another process has replaced the files since this one loaded them, so build from the config.
            return self.decode(entry.config)[0]._replace(latency_ms=entry.latency_ms)
        result = as_framework_call(self._tuner._load_result_from_disk)(self.key)
        if result and self._program:
            setattr(result.kernel, ATTRIBUTE, self._program)
        return result and as_winner(result)

    def save(self, winner: Winner) -> None:
        self._program = program_of(winner.native.kernel)
        if self.request.places and not self._program.why_unprovable():
            with session.warn_on_failure():
                self._tuner._save_result_to_disk(self.key, winner.native)

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        self._program = program_of(winner.native.kernel)
        with scratch_directory() as scratch:
            path = Path(scratch, "autotuner", self.key)
            winner.native.save_to_disk(path)
            files = {f.name: File.of(f.read_bytes(), f.stat().st_mode & 0o777) for f in path.iterdir()}
        return [(self.request.places[0], files)]

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        candidate = find_candidate(self.to_sweep(), config)
        return candidate or Winner({"kwargs": config}, None, dict(config)), candidate is not None

    def record_of(self, winner: Winner) -> dict[str, Any]:
        """Programs choose among tunings by their times, so a replay needs those too."""
        times = {LATENCY: winner.latency_ms, REFERENCE: winner.reference_ms}
        record = with_occurrence(
            self.to_sweep(), winner, lambda config: repr(config) == repr(winner.native.config)
        )
        return record | {name: value for name, value in times.items() if value is not None}

    def facts_of(self, winner: Winner) -> dict[str, Any]:
        facts = {REFERENCE: winner.reference_ms} | self.timings_fact()
        # A tuning that was proved by its files alone could not be kept beside the next program.
        entry, cache = self.stored_entry, self.request.places and self.request.places[0].cache
        is_unnamed = entry and cache and not entry.program_id and can_create(cache.path)
        return facts | {PROGRAM_ID: self._program_id()} if is_unnamed else facts

    def prepare(self, winner: Winner) -> Winner:
        if not isinstance(winner.native, dict):  # a result holds its kernel
            self.kernel_id = None if self.request.id else tracking.id_of(winner.native.kernel)
            return winner
        config = winner.native
        kernel = as_framework_call(self._compile_config)(None, **as_arguments(config))
        tracking.record_needed(kernel)
        self.kernel_id = tracking.id_of(kernel)
        if winner.latency_ms is None:  # a record that was written by hand, or before records held times
            return self.sweep([winner], reuse=False)
        return with_result(winner, kernel)


def _digest_in(pickled: bytes) -> str | None:
    """The digest of a stored program, or None if it cannot be unpickled. tilelang unpickles it too."""
    try:
        func = pickle.loads(pickled)
    except Exception:
        return None
    return Program(func).digest


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def _readable(value: Any) -> Any:
    """The tuner has reduced each tensor to ("tensor", dtype, shape, strides)."""
    if type(value) is not tuple:
        return value
    if len(value) == 4 and isinstance(value[0], str) and value[0] == "tensor":
        return _Tensor(value[1], value[2])
    return tuple(map(_readable, value))
