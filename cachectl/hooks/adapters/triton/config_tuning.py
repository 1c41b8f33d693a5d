"""Tuning over `triton.Config` objects, which Triton's tuner and FlagGems' subclass of it share."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from typing import Any

import triton
from triton.runtime import JITFunction

from cachectl.formats.base.values import flat_config, join_values
from cachectl.hooks.adapters.triton.kernels import (
    CONFIG_OPTIONS,
    PROGRAM,
    KernelCall,
    compiler,
    current_gpu,
    describe,
    mark_needed,
)
from cachectl.hooks.adapters.triton.programs import debugging_switch
from cachectl.hooks.explain import Cause
from cachectl.hooks.explain.arguments import as_json
from cachectl.hooks.explain.definitions import closure_text
from cachectl.hooks.explain.texts import short_hash, stable_repr, without_addresses
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.serve import tracking
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.probes import ask_for
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import changed_source
from cachectl.hooks.serve.tuning import (
    OCCURRENCE,
    RecordName,
    Tuning,
    Winner,
    find_candidate,
    program_id_of,
    record_key,
    with_occurrence,
)
from cachectl.hooks.session import StrictMiss, session
from cachectl.model.entry import Entry, Files, measured
from cachectl.model.private_texts import screened_value

_WINNER_PROGRAM = "winner_program"  # a fact


def name_of(tuner: Any) -> str:
    names = (getattr(each, "__name__", None) for each in (tuner, getattr(tuner, "base_fn", None), tuner.fn))
    return str(next(filter(None, names)))


def describe_tuning(kind: str, tuner: Any, key: Any) -> tuple[Request, RecordName]:
    function = tuner.fn
    while not isinstance(function, JITFunction):
        function = function.fn
    request = Request(kind, name_of(tuner), gpu=current_gpu)
    describe(request, function, join_values(as_json(key)), key)
    request.arguments = join_values(screened_key(key, request.public))
    short = f"{tuner.fn.__module__}::{name_of(tuner)}"
    candidates = digest_of_configs(tuner.configs)
    return request, RecordName.of(request, short, record_key(key), candidates, closure_text(function.fn))


def digest_of_configs(configs: Iterable[Any]) -> str:
    return short_hash(*(without_addresses(str(config)) for config in configs))


def screened_key(key: Any, public: tuple[str, ...]) -> list[Any]:
    """As JSON holds it, with a digest for each value that may be private."""
    texts = list(map(stable_repr, key))
    shown = [screened_value(text, public) for text in texts]
    return [
        as_json(value) if new == text else new for value, text, new in zip(key, texts, shown, strict=True)
    ]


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
    record = {"kwargs": config.kwargs, **{name: getattr(config, name, None) for name in CONFIG_OPTIONS}}
    record |= {
        name: v for name, v in vars(config).items() if v is not None and name not in (*record, "pre_hook")
    }
    return Winner(as_json(record), median(timing), config)


def median(timing: Any) -> float | None:
    return measured(timing[0] if isinstance(timing, list | tuple) else timing)


class ConfigTuning(Tuning):
    def __init__(
        self, kind: str, tuner: Any, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.tuner, self.key, self.args, self.kwargs = tuner, key, args, kwargs
        self.timings: dict[Any, Any] = {}  # of this process's sweep
        self.stored_timings: dict[Any, Any] = {}
        self._failed_ahead: list[Any] = []
        self.request, self.name = describe_tuning(kind, tuner, key)
        self.signature = join_values(as_json(key))
        named = named_arguments(tuner, args, kwargs)
        tensors = [f"the dtype of {name}" for name, value in named.items() if hasattr(value, "dtype")]
        self.request.parameters = [*(name for name in tuner.keys if name in named), *tensors]
        source_traits = self.request.source_traits
        self.request.source_traits = lambda: source_traits() | {"candidates": self.name.candidates}
        self.request.compiler_traits = self.compiler_traits
        self.request.program_id = cache(lambda: program_id_of(tuner.configs, self._program_of))
        self.request.find_outdated = self._find_outdated
        self.request.not_cacheable = debugging_switch()

    def compiler_traits(self) -> dict[str, Any]:
        return compiler(None)

    def candidates(self) -> Iterable[Any]:
        return list(self.tuner.configs)

    def _program_of(self, config: Any) -> str | None:
        """The program that the source gives now for this config. None if it gives none."""
        try:
            found = self._ask_for_compile(config)
            return found.program_id() if isinstance(found, KernelCall) else getattr(found, PROGRAM, None)
        except StrictMiss:
            raise
        except Exception:
            return None

    def candidate_programs(self) -> list[str | None]:
        return [self._program_of(each.native) for each in self.to_sweep()]

    def _ask_for_compile(self, config: Any) -> Any:
        """The compile that a launch with this config asks for, or the kernel if that is in Triton's memory."""
        return ask_for(self.request.kernel, partial(self._warm_up, config))

    def _find_outdated(self, entry: Entry, files: Files) -> Cause | None:
        """A tuning holds no code, so one without a record of its winner's program can change no result."""
        stored = entry.config and entry.fact(_WINNER_PROGRAM)
        now = stored and self._program_of(self.decode(entry.config or {})[0].native)
        return changed_source(self.request, entry) if now and now != stored else None

    def facts_of(self, winner: Winner) -> dict[str, Any]:
        is_timed_here = self.request.id and self.timings
        return {_WINNER_PROGRAM: self._program_of(winner.native)} if is_timed_here else {}

    def chosen(self, config: Any) -> Winner:
        """The framework's choice, unless it failed and another did not: `min` lets a NaN win."""
        timed = [
            as_winner(each, timing) for each, timing in self.timings.items() if median(timing) is not None
        ]
        winner = as_winner(config, self.timings.get(config))
        if winner.latency_ms is None and config in self.timings:
            return min(timed, key=lambda each: each.latency_ms or 0, default=winner)
        return winner

    def compile(self, candidates: list[Winner]) -> None:
        from cachectl.hooks.adapters.triton.compile_ahead import compile_ahead

        with session.warn_on_failure():
            self._failed_ahead = compile_ahead([each.native for each in candidates], self._ask_for_compile)

    def uncompilable(self) -> list[Winner]:
        return [as_winner(each) for each in self._failed_ahead if median(self.timings.get(each)) is None]

    def bench(self, config: Any, precise: bool) -> Any:
        """Time one candidate through the tuner, which runs its hooks and knows which errors are failures."""
        from cachectl.hooks.adapters.triton.timers import precise_timer

        probe = copy.copy(self.tuner)
        probe.nargs = self.named_positionals()
        with within(timer=precise_timer if precise else context.timer):
            return as_framework_call(probe._bench)(*self.args, config=config, **self.kwargs)

    def quick_timing(self) -> AbstractContextManager[None]:
        from cachectl.hooks.adapters.triton.timers import QuickTimer

        return within(timer=QuickTimer() if session.settings.max_workers > 1 else None)

    def compile_unless_alone(self, configs: Iterable[Any]) -> None:
        """On one core, compiling ahead would only add work."""
        from cachectl.hooks.timing.parallel_compile import compiles_at_once

        if compiles_at_once() > 1:
            self.compile(list(map(as_winner, configs)))

    def named_positionals(self) -> dict[str, Any]:
        return dict(zip(self.tuner.arg_names, self.args, strict=False))

    def after_timing(self, winner: Winner) -> None:
        """Zero what the timed launches have added up in, as the tuner does after its sweep."""
        arguments = self.named_positionals() | self.kwargs | winner.native.all_kwargs()
        as_framework_call(self.tuner.pre_hook)(arguments, reset_only=True)

    def timed(self) -> list[Winner]:
        return [as_winner(config, timing) for config, timing in self.timings.items()]

    def time(self, candidate: Winner) -> float | None:
        return median(self.bench(candidate.native, precise=True))

    def adopt(self, winner: int, latencies: list[float | None]) -> Winner:
        timings = zip(self.timings.items(), latencies, strict=True)
        self.timings = {config: _scaled(timing, latency) for (config, timing), latency in timings}
        return self.timed()[winner]

    def add_to_sweep(self, candidate: Winner) -> None:
        with self.resetting_on_error(candidate):
            self.timings[candidate.native] = self.bench(candidate.native, precise=True)

    @contextmanager
    def resetting_on_error(self, candidate: Winner) -> Iterator[None]:
        """The program may still go on, with a stored winner or another sweep."""
        try:
            yield
        except Exception:
            with suppress(Exception):
                self.after_timing(candidate)
            raise

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        wanted, candidates = flat_config(CONFIG_OPTIONS) | config, list(map(as_winner, self.candidates()))
        if found := find_candidate(candidates, wanted):
            return found, True
        # Older records lack the fields beyond `CONFIG_OPTIONS`, and `ir_override` is a path, which a move changes.
        wanted = {name: value for name, value in wanted.items() if name not in ("ir_override", OCCURRENCE)}
        alike = [each for each in candidates if _basic_config(each) == wanted]
        if "ir_override" in config:
            file = os.path.basename(config["ir_override"])
            alike = [each for each in alike if os.path.basename(each.record.get("ir_override", "")) == file]
        if alike:
            return alike[0], True
        options = {name: wanted.pop(name) for name in CONFIG_OPTIONS if name in wanted}
        return as_winner(triton.Config(wanted, **options)), False

    def record_of(self, winner: Winner) -> dict[str, Any]:
        return with_occurrence(
            map(as_winner, self.candidates()), winner, lambda config: config is winner.native
        )

    def leave_as_after_a_sweep(self, winner: Winner) -> None:
        """Programs count on zeroed buffers, and read the timings. Unknown ones are infinite, the duration 0."""
        if not self.timings:
            self.after_timing(winner)
        won = [math.nan if winner.latency_ms is None else winner.latency_ms] * 3
        others = {config: [math.inf] * 3 for config in self.candidates() if config is not winner.native}
        self.tuner.configs_timings = self.timings or self.stored_timings or {winner.native: won} | others
        vars(self.tuner).setdefault("bench_time", 0.0)

    def _warm_up(self, config: Any) -> Any:
        """The config's kernel, compiled but not launched."""
        keywords = self.kwargs | config.all_kwargs()
        if config.pre_hook:  # it may shape the arguments, such as a tensor descriptor's block
            config.pre_hook(self.named_positionals() | keywords)
            if context.shared_work:
                context.shared_work.after_callback()
        return self.tuner.fn.run(*self.args, **keywords | {"warmup": True})

    def prepare(self, winner: Winner) -> Winner:
        def compile_and_load() -> Any:
            kernel = self._warm_up(winner.native)
            kernel = kernel.result() if hasattr(kernel, "result") else kernel  # an asynchronous compile
            if isinstance(kernel, triton.compiler.CompiledKernel):
                _load(kernel)
                mark_needed(kernel)
                self.kernel_id = tracking.id_of(kernel)

        as_framework_call(compile_and_load)()
        return winner


def _load(kernel: Any) -> None:
    """Fails if the kernel needs more than the GPU has, such as shared memory."""
    launcher = kernel.run
    if isinstance(launcher, partial) and launcher.func.__name__ == "_raise_error":  # it has failed before
        launcher()


def _scaled(timing: Any, latency: float | None) -> Any:
    """A timing of the same shape, with this latency as its median."""
    if not isinstance(timing, list | tuple):  # from a program's own timer
        return math.inf if latency is None else latency
    if latency is None:
        return [math.inf] * len(timing)
    return [latency, *(each * latency / timing[0] if timing[0] else latency for each in timing[1:])]


def _basic_config(winner: Winner) -> dict[str, Any]:
    return flat_config({name: winner.record[name] for name in ("kwargs", *CONFIG_OPTIONS)})
