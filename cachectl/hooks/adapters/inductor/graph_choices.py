"""The choices that Inductor makes by timing while it builds a graph, as configs that can be recorded and pinned.

One choice depends on the times of another: a slower template wins if it saves enough by a fusion. So a replay
gives Inductor the recorded times, and Inductor's own rules lead to the same graph.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import torch

from cachectl.formats.inductor import TIMINGS
from cachectl.hooks.adapters.inductor import choices
from cachectl.hooks.adapters.inductor.record_names import OF_GRAPHS, digest_of_source, record_name
from cachectl.hooks.adapters.inductor.requests import new_request
from cachectl.hooks.explain import Cause
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.replay.held import TIMINGS_MS
from cachectl.hooks.serve.tuning import Winner
from cachectl.model.entry import measured
from cachectl.model.private_texts import digest_of

_STEP_OF_A_PADDING = "base mm time"  # Inductor needs it only where the decision itself is missing


class _GraphChoice(ABC):
    """A winner's `native` is the result, as Inductor expects it."""

    signature: str | None = None

    def __init__(self, what: str, key: list[Any], candidates: str = "") -> None:
        self.request = new_request(TIMINGS, what, None)
        self.name = record_name(OF_GRAPHS + what, key, candidates)

    @abstractmethod
    def encode(self, result: Any) -> dict[str, Any]: ...

    @abstractmethod
    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]: ...

    def prepare(self, winner: Winner) -> Winner:
        return winner

    def has_pin(self) -> bool:
        return choices.is_replaying() and not isinstance(choices.find_pin(self), Cause)

    def replayed(self) -> Any:
        """The pinned result. None after a fallback, and in other modes."""
        pinned = choices.replay(self, choices.find_pin(self)) if choices.is_replaying() else None
        if pinned is None:
            return None
        self._keep(pinned.prepared.config)
        return pinned.prepared.native

    def note(self, result: Any) -> None:
        self._keep(self.encode(result))

    def _keep(self, config: dict[str, Any]) -> None:
        choices.hold(self.name, config)
        choices.keep(self.request, self.name, config)


class Race(_GraphChoice):
    """Max-autotune's, among the kernels for one operation. Its result is the time of each."""

    def __init__(self, kernels: list[Any], op: str, inputs: str, *hints: Any) -> None:
        self._labels = _labels_of(kernels)
        paths = [getattr(getattr(each, "bmreq", None), "module_path", None) for each in kernels]
        candidates = short_hash(list(self._labels.values()), list(map(digest_of_source, filter(None, paths))))
        is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        super().__init__(op, [inputs, is_tf32, *filter(None, hints)], candidates)

    def encode(self, result: dict[Any, float]) -> dict[str, Any]:
        times = {digest_of(self._labels[each]): ms for each, ms in result.items() if math.isfinite(ms)}
        return {"choice": self._labels[min(result, key=result.__getitem__)], TIMINGS_MS: times}

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        recorded = config.get(TIMINGS_MS, {})
        times = {each: measured(recorded.get(digest_of(label))) for each, label in self._labels.items()}
        winner = next((each for each, label in self._labels.items() if label == config["choice"]), None)
        if winner is None:
            return Winner({"kwargs": {"choice": config["choice"]}}, None, None), False
        best = times.pop(winner) or 0.0
        others = {each: ms if ms is not None and ms >= best else math.inf for each, ms in times.items()}
        return Winner({"kwargs": config}, None, {winner: best, **others}), True  # the first wins a tie

    def prepare(self, winner: Winner) -> Winner:
        """A kernel that does not fit this GPU would otherwise fail the whole graph."""
        if compile_kernel := getattr(next(iter(winner.native or ()), None), "precompile", None):
            as_framework_call(compile_kernel)()
        return winner

    def expected(self) -> dict[Any, float] | None:
        """Times for all kernels if there is a pin, so that Inductor does not compile the losers."""
        return dict.fromkeys(self._labels, math.inf) if self.has_pin() else None


def _labels_of(kernels: list[Any]) -> dict[Any, str]:
    """A template's own key holds Triton's build, and its name ends in a count of the process's templates."""
    labels = {
        each: f"{each.name.rstrip('_0123456789')}: {each.description}"
        for each in kernels
        if getattr(each, "description", None)
    }
    uses = Counter(labels.values())
    return {each: labels[each] if uses[labels.get(each, "")] == 1 else each.hash_key() for each in kernels}


class Fusion(_GraphChoice):
    """The time of a kernel that Inductor has generated to see whether a fusion pays."""

    def __init__(self, module: Any) -> None:
        self._module = module
        super().__init__("fusion", [digest_of_source(module.__file__)])

    def encode(self, result: float) -> dict[str, Any]:
        return {TIMINGS_MS: result if math.isfinite(result) else None}

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        ms = config[TIMINGS_MS]
        return Winner({"kwargs": config}, None, math.inf if ms is None else float(ms)), True

    def prepare(self, winner: Winner) -> Winner:
        if math.isfinite(winner.native):
            as_framework_call(self._module.triton_.precompile)()
        return winner


class Value(_GraphChoice):
    """Whether to pad a matrix product, or the time of an operation that is being scheduled."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._is_a_step = keys[0].startswith(_STEP_OF_A_PADDING)
        super().__init__("padding" if "exclude_pad" in keys[0] else "schedule", list(keys))

    def encode(self, result: Any) -> dict[str, Any]:
        return {"choice" if isinstance(result, bool) else TIMINGS_MS: result}

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        (value,) = config.values()
        return Winner({"kwargs": config}, None, value), isinstance(value, int | float)

    def note_unpinned(self, result: Any) -> None:
        """A missing pin is a fallback only now, since a pass may go on without the value."""
        if not self._is_a_step:
            if choices.is_replaying() and isinstance(cause := choices.find_pin(self), Cause):
                choices.report(self.request, self.name, cause)
            self.note(result)
