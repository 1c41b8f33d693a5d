"""Sweeping a tilelang tuning through the tuner's own `run`, and timing its candidates again."""

from __future__ import annotations

import copy
import sys
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cachectl.hooks.adapters.tilelang import module
from cachectl.hooks.explain.arguments import as_json
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.serve import gpu
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.tuning import Tuning, Winner
from cachectl.hooks.timing import device_timer
from cachectl.hooks.timing.parallel_compile import compile_all
from cachectl.model.entry import measured

CALLBACKS = ("ref_prog", "supply_prog", "manual_check_prog")
ROOTS_CALLBACKS = "_cachectl_callbacks"  # set on the tuner of a rank that takes the root's tuning


def callbacks_of(tuner: Any) -> str:
    """Their digest. Inputs that the program gives are in a `supply_prog` that tilelang has made."""
    from cachectl.hooks.serve.callbacks import digest_of_callbacks

    callbacks = (getattr(tuner.profile_args, name) for name in CALLBACKS)
    return getattr(tuner, ROOTS_CALLBACKS, None) or digest_of_callbacks(callbacks)


def _link_host_code(kernel: Any) -> None:
    """A new kernel runs a C compiler at its first launch, which takes longer than all of its timings."""
    with suppress(Exception):  # other backends have no such step, and a failure shows again at the launch
        adapter = kernel.adapter
        executable = adapter.executable or adapter.get_exportable_executable()
        executable.jit()
        if adapter.executable is None:  # 0.1.12 keeps one for each device
            adapter._executables_by_device.setdefault(sys.modules["torch"].cuda.current_device(), executable)


class TimedKernel:
    """Stands in for the kernel in the sweep, to see its timing and to be able to repeat it."""

    def __init__(self, kernel: Any, precise: bool, reservation: Any) -> None:
        self.kernel, self._precise, self._reservation = kernel, precise, reservation
        self.latency_ms: float | None = None
        self._profiler: Any = None
        self._options: dict[str, Any] = {}  # what the sweep passed to `do_bench`

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernel, name)

    def get_profiler(self, *args: Any, **kwargs: Any) -> Any:
        # The sweep checks and times on threads of its own, where a reference program may start another tuning.
        context.reservation = self._reservation
        self._profiler = self.kernel.get_profiler(*args, **kwargs)
        watched = copy.copy(self._profiler)
        watched.do_bench = self._watch
        return watched

    def _watch(self, *reference: Any, input_tensors: Any = None, **options: Any) -> Any:
        latency = self._bench(reference, input_tensors, options)
        if not reference:
            self.latency_ms = measured(latency)
            self._options = {name: value for name, value in options.items() if name != "early_stop_baseline"}
        return latency

    def time_again(self, inputs: Inputs) -> Any:
        return self._bench((), inputs.of(self._profiler), self._options)

    def _bench(self, reference: tuple[Any, ...], inputs: Any, options: dict[str, Any]) -> Any:
        profiler = self._profiler
        # A program that brings its own timer, or chooses another backend, measures something else on purpose.
        is_stock = str(getattr(profiler.do_bench, "__module__", "")).startswith("tilelang.")
        is_default = is_stock and options.get("backend", "event") == "event"
        if self._precise and is_default and inputs is not None and gpu.is_usable():
            launch = reference[0] if reference else profiler.adapter
            return device_timer.quantiles(partial(launch, *inputs))[0]
        return profiler.do_bench(*reference, input_tensors=inputs, **options)


class Inputs:
    """Candidates with the same parameters are timed on the same tensors. Only one set is kept at a time."""

    def __init__(self, supply: Callable[[Any], Any] | None) -> None:
        self._supply = supply
        self._signature: str | None = None
        self._tensors: Any = None

    def of(self, profiler: Any) -> Any:
        parameters = profiler._get_params(with_output=False)
        if repr(parameters) != self._signature:
            self._signature = self._tensors = None
            self._tensors = (
                self._supply(parameters) if self._supply else profiler._get_inputs(with_output=False)
            )
            self._signature = repr(parameters)
        return self._tensors


class SweptTuning(Tuning):
    def __init__(self, tuner: Any, run: Callable[..., Any]) -> None:
        """`run` calls the tuner's original method on a copy of it, with the program's arguments."""
        self._tuner, self._run = tuner, run
        self._compiled: dict[str, Any] = {}  # by config: the kernel, or the error
        self._swept: list[Winner] = []
        self._timed: dict[str, TimedKernel] = {}  # by config
        self._reference_ms: float | None = None
        self._inputs = Inputs(tuner.profile_args.supply_prog)

    @abstractmethod
    def _compile_config(self, sweep: Any, /, **config: Any) -> Any: ...

    def to_sweep(self) -> list[Winner]:
        return [Winner({"kwargs": as_json(config)}, None, dict(config)) for config in self._tuner.configs]

    def compile(self, candidates: list[Winner]) -> None:
        missing = {
            _name(each.native): each.native for each in candidates if _name(each.native) not in self._compiled
        }
        compiles = [partial(self._compile_and_link, config) for config in missing.values()]
        threads = getattr(self._tuner, "_resolve_num_compile_workers", lambda: None)()
        self._compiled |= zip(missing, compile_all(compiles, threads), strict=True)

    def _compile_and_link(self, config: dict[str, Any]) -> Any:
        kernel = self._compile_config(context.sweep, **as_arguments(config))
        with context.compile_permit:
            _link_host_code(kernel)
        return kernel

    def uncompilable(self) -> list[Winner]:
        return [each for each in self._swept if isinstance(self._compiled.get(_name(each.native)), Exception)]

    def sweep(self, candidates: list[Winner] | None, *, reuse: bool, precise: bool = False) -> Winner:
        sweep, reservation = context.sweep, context.reservation
        self._swept, self._timed = candidates or self.to_sweep(), {}

        def kernel_of(**arguments: Any) -> TimedKernel:
            kernel = self._compiled.get(_name(arguments)) or self._compile_config(sweep, **arguments)
            if isinstance(kernel, Exception):
                raise kernel
            timed = self._timed[_name(arguments)] = TimedKernel(kernel, precise, reservation)
            return timed

        probe = copy.copy(self._tuner)
        probe.configs, probe._memory_cache = [each.native for each in self._swept], {}
        probe._load_result_from_disk = probe._save_result_to_disk = lambda *args: None
        probe.jit_compile = kernel_of
        # A grouped compile would not ask `kernel_of`, and build everything a second time.
        winner = as_winner(self._run(probe, **{"enable_grouped_compile": False} if precise else {}))
        self._reference_ms = winner.reference_ms
        return winner

    def timed(self) -> list[Winner]:
        if not self._timed:  # there was no sweep, or it used grouped compiles
            return []
        latencies = {name: timed.latency_ms for name, timed in self._timed.items()}
        return [each._replace(latency_ms=latencies.get(_name(each.native))) for each in self._swept]

    def time(self, candidate: Winner) -> float | None:
        return measured(as_framework_call(self._timed[_name(candidate.native)].time_again)(self._inputs))

    def after_timing(self, winner: Winner) -> None:
        self._inputs = Inputs(self._tuner.profile_args.supply_prog)

    def adopt(self, winner: int, latencies: list[float | None]) -> Winner:
        for candidate, latency in zip(self._swept, latencies, strict=True):
            if kernel := self._timed.get(_name(candidate.native)):
                kernel.latency_ms = latency
        adopted = self._swept[winner]._replace(latency_ms=latencies[winner], reference_ms=self._reference_ms)
        return with_result(adopted, self._timed[_name(adopted.native)].kernel)


def with_result(winner: Winner, kernel: Any) -> Winner:
    """A winner whose `native` is a config, with the result that tilelang's sweep would have returned."""
    config, times = winner.native, {"latency": winner.latency_ms, "ref_latency": winner.reference_ms}
    kernel.update_tuner_result(config=config, **times)
    result = module("autotuner.tuner").AutotuneResult(
        config=config, libcode=kernel.get_kernel_source(), func=kernel.prim_func, kernel=kernel, **times
    )
    return winner._replace(native=result)


def _name(config: dict[str, Any]) -> str:
    """The same for a config, and for the arguments that the tuner makes of it."""
    arguments = dict(config)
    key = getattr(module("autotuner.tuner"), "_PASS_CONFIGS_KEY", None)
    passes = arguments.pop(key, None) or arguments.pop("pass_configs", None) if key else None
    return repr([sorted(arguments.items()), passes or None])


def as_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """A config as the keyword arguments that the tuner passes to its compile function."""
    arguments, name = dict(config), getattr(module("autotuner.tuner"), "_PASS_CONFIGS_KEY", None)
    if name:
        arguments[name] = arguments.pop("pass_configs", None)
    return arguments


def as_winner(result: Any) -> Winner:
    return Winner(
        {"kwargs": as_json(result.config)}, measured(result.latency), result, measured(result.ref_latency)
    )
