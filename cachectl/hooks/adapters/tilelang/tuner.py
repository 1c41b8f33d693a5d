"""tilelang's `AutoTuner`."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cachectl.entry import File, Files, measured
from cachectl.formats.tilelang import TUNING
from cachectl.hooks import tracking, tuning
from cachectl.hooks.adapters.tilelang import module, places
from cachectl.hooks.adapters.tilelang.kernels import Call, compiler, current_gpu
from cachectl.hooks.patching import Hook, theirs
from cachectl.hooks.session import session
from cachectl.hooks.tuner import Tuning, Winner
from cachectl.hooks.work import Place, Work, as_json, call_text, context, short_hash, stable_repr, within


class _Keyed(BaseException):
    """Stops `AutoTuner.run` once it has worked out its key."""


def run_tuner(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    job = _TilelangTuning(tuner, lambda probe: original(probe, *args, **kwargs))
    if job.is_given_a_config or job.key in tuner._memory_cache:
        result = original(tuner, *args, **kwargs)
        if job.is_given_a_config:
            tracking.needed(result.kernel)
        return result
    result = tuning.settle(job).native
    if job.work.id and "replay" not in session.settings.modes:
        tuner._memory_cache[job.key] = result
    return result


class _TilelangTuning(Tuning):
    """Runs copies of the program's tuner, each with the parts of `run` that it must not do taken out."""

    def __init__(self, tuner: Any, run: Callable[[Any], Any]) -> None:
        self._tuner, self._run = tuner, run
        self.key = self._find_key()
        args, keywords = tuner._kernel_parameters or ((), ())
        self._call = call = Call.of(tuner.fn, _readable(args), {k: _readable(v) for k, v in keywords})
        given = call.named()
        self.is_given_a_config = not tuner.configs or any(
            name in tuner.configs[0] for name in Call(call.function, args, dict(keywords)).named()
        )
        self.checked = not tuner.profile_args.skip_check
        self.kernel_id = f"{call.function.__module__}::{call.function.__qualname__}"
        self.record_key = json.dumps([f"{name}={stable_repr(given[name])}" for name in sorted(given)])
        self.work = Work(TUNING, "main", call.function.__name__, call_text(call.args, call.kwargs))
        self.work.gpu, self.work.traits = partial(current_gpu, initialise=True), self._traits
        self.work.not_cacheable = self._why_not_stored()
        if not self.work.not_cacheable:
            self.work.places = places("autotuner", self.key)

    def _find_key(self) -> Any:
        def stop(*args: Any) -> None:
            self._tuner.configs = probe.configs  # `run` has called it, if it was a function
            raise _Keyed(self._tuner.generate_cache_key(*args))

        probe = copy.copy(self._tuner)
        probe.generate_cache_key = stop
        try:
            self._run(probe)
        except _Keyed as keyed:
            return keyed.args[0]
        raise NotImplementedError("AutoTuner.run made no key")

    def _why_not_stored(self) -> str | None:
        env = module().env
        if not env.is_cache_enabled() or env.is_autotune_cache_disabled():
            return "tilelang's disk cache is off"
        if self._tuner.compile_args.execution_backend == "torch":
            return "the torch backend saves nothing"
        return (
            "tilelang saves no tuning that has ref_prog, supply_prog or given inputs"
            if self.key is None
            else None
        )

    def _traits(self) -> dict[str, Any]:
        candidates = short_hash(as_json(self._tuner.configs))
        return compiler(self._tuner.compile_args.target) | {
            "source": self._call.source(),
            "candidates": candidates,
        }

    def _compile_config(self, sweep: Any, /, **config: Any) -> Any:
        """Runs on the tuner's threads, which inherit no context."""
        tuner = self._tuner
        call = self._call._replace(
            kwargs=self._call.kwargs | {k: v for k, v in config.items() if k[:2] != "__"}
        )
        with within(sweep=sweep, call=call):
            if compile_config := tuner.jit_compile or getattr(tuner, "_default_compile", None):
                return compile_config(**config)
            return tuner.compile_args.compile_program(tuner.fn(**config))

    def _time(self, configs: Any) -> Winner:
        probe = copy.copy(self._tuner)
        probe.configs, probe._memory_cache = configs, {}
        probe._load_result_from_disk = probe._save_result_to_disk = lambda *args: None
        probe.jit_compile = partial(self._compile_config, context.sweep)
        return _as_winner(self._run(probe))

    def load(self) -> Winner | None:
        result = theirs(self._tuner._load_result_from_disk)(self.key)
        return result and _as_winner(result)

    def sweep(self, store: bool) -> Winner:
        winner = self._time(self._tuner.configs)
        if store and self.work.places:
            with session.bookkeeping():
                self._tuner._save_result_to_disk(self.key, winner.native)
        return winner

    def time_again(self, stored: Winner) -> Winner | None:
        """tilelang keeps only the best timing, so the stored winner gets a sweep of its own."""
        with suppress(RuntimeError, ValueError):  # it failed, or is no candidate
            return self._time(
                [config for config in self._tuner.configs if as_json(config) == stored.config][:1]
            )
        return None

    def files(self, winner: Winner) -> list[tuple[Place, Files]]:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "autotuner", self.key)
            winner.native.save_to_disk(path)
            files = {f.name: File.of(f.read_bytes(), f.stat().st_mode & 0o777) for f in path.iterdir()}
        return [(self.work.places[0], files)]

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        candidate = next((each for each in self._tuner.configs if as_json(each) == config), None)
        return Winner({"kwargs": config}, None, dict(candidate or config)), candidate is not None

    def prepare(self, winner: Winner) -> Winner:
        if not isinstance(winner.native, dict):  # a result holds its kernel
            return winner
        tuners, arguments = module("autotuner.tuner"), dict(winner.native)
        if hasattr(tuners, "_PASS_CONFIGS_KEY"):
            arguments[tuners._PASS_CONFIGS_KEY] = arguments.pop("pass_configs", None)
        kernel = theirs(self._compile_config)(None, **arguments)
        tracking.needed(kernel)
        kernel.update_tuner_result(latency=None, config=winner.native, ref_latency=None)
        result = tuners.AutotuneResult(
            config=winner.native, libcode=kernel.get_kernel_source(), func=kernel.prim_func, kernel=kernel
        )
        return winner._replace(native=result)


def _as_winner(result: Any) -> Winner:
    return Winner({"kwargs": as_json(result.config)}, measured(result.latency), result)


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
