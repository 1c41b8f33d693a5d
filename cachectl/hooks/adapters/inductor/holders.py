"""Recording and replaying the choices that are built into a cached graph or function, which a hit does not make."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from cachectl.formats.inductor import FUNCTION, TIMINGS, WINNER
from cachectl.formats.inductor.keys import content_name
from cachectl.formats.recorded.format import config_in
from cachectl.hooks.adapters.inductor import choices
from cachectl.hooks.adapters.inductor.record_names import OF_ANY, OF_GRAPHS
from cachectl.hooks.adapters.inductor.requests import new_request
from cachectl.hooks.explain import SOURCE_CHANGED, UNPROVED, Cause
from cachectl.hooks.replay.held import CHOICES, HeldChoice, choices_in
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.tuning import RecordName
from cachectl.hooks.session import session
from cachectl.model.entry import Entry

_UNSUPPORTED = "unsupported"  # the reason for a fallback
# Inductor's options with which it times something for a graph, and those with which no hook can pin that.
_CHOOSING = ("max_autotune", "max_autotune_gemm", "benchmark_fusion")
_UNPINNABLE = (
    "triton.multi_kernel",
    "multi_kernel_hints",
    "benchmark_combo_kernel",
    "combo_kernel_compile_time_autotune",
    "incremental_autotune",
    "pipeline_max_autotune_gemm",
)


@dataclass
class _Held:
    request: Request
    name: RecordName
    config: dict[str, Any]
    signature: str | None = None

    @classmethod
    def of(cls, choice: HeldChoice) -> _Held:
        kind = TIMINGS if choice.kernel.startswith(OF_GRAPHS) else WINNER
        return cls(new_request(kind, choice.kernel.partition("::")[2], None), choice.name, choice.config)

    def outcome(self) -> Entry | Cause:
        """The source of its pin if that is the same choice, and otherwise the reason for a fallback."""
        pin = choices.find_pin(self)
        if isinstance(pin, Cause):
            return pin
        if pin.entry.state == "ok" and config_in(pin.record) == self.config:
            return pin.entry
        return Cause(_UNSUPPORTED, "the graph is built with another choice than the pin")

    def is_overruled(self) -> bool:
        outcome = self.outcome()
        return isinstance(outcome, Cause) and outcome.reason == _UNSUPPORTED


def _is_on(option: str) -> bool:
    """An option may be of another release."""
    return bool(
        reduce(lambda owner, name: getattr(owner, name, None), option.split("."), torch._inductor.config)
    )


def _may_choose() -> bool:
    """The options are part of a graph's key, so this holds for the cached graph too."""
    return any(map(_is_on, _CHOOSING)) or choices.builds_winners_in()


def facts(made: choices.Made, extended: Entry | None) -> dict[str, Any]:
    """For a new build, which may have been added to an entry for other sizes."""
    earlier = choices_in(extended) if extended else []
    if earlier is None or not made.is_complete:
        return {CHOICES: None}
    return {CHOICES: list({repr(each): list(each) for each in earlier + made.choices}.values())}


def key_for_graph(key: str, usual: Entry | None) -> str:
    """Inductor's own key if its entry suits this job. Otherwise another, so that other jobs keep their graph."""
    held = usual and choices_in(usual)
    if held is None:
        suits = not _may_choose() or (usual is None and not choices.is_replaying())
    else:
        suits = not (choices.is_replaying() and any(_Held.of(each).is_overruled() for each in held))
    return key if suits else key[0] + content_name(f"{key} {_digest_of_pins()}".encode())


def _digest_of_pins() -> str:
    from cachectl.hooks.replay.pinning import pins_for_now

    prefix = OF_ANY if choices.builds_winners_in() else OF_GRAPHS
    return pins_for_now().digest(prefix) if choices.is_replaying() else ""


def why_passed_over(usual: Entry) -> Cause:
    if choices_in(usual) is None:
        return Cause(UNPROVED, "nothing shows which choices the cached graph is built with", usual)
    return Cause(SOURCE_CHANGED, "the cached graph is built with other choices than the pins", usual)


def must_trace_again(function: Entry) -> bool:
    """A padding is chosen before there is a graph. Tracing again shows that choice, and is no miss."""
    return choices.needs_every_choice() and choices_in(function) != []


def account_for(request: Request, loaded: Entry | None) -> None:
    """After a hit, or with None after a load that passed the caches by."""
    if not choices.needs_every_choice():
        return
    report_unpinnable_options()
    held = loaded and choices_in(loaded)
    if held is None and (_may_choose() or (request.kind == FUNCTION and _digest_of_pins())):
        _report_unseen(request, f"nothing shows which choices {request.label} is built with")
    for each in map(_Held.of, held or ()):
        if choices.is_replaying():
            choices.report(each.request, each.name, each.outcome())
        choices.keep(each.request, each.name, each.config)


def report_unpinnable_options() -> None:
    for option in filter(_is_on, _UNPINNABLE) if choices.needs_every_choice() else ():
        _report_unseen(new_request(TIMINGS, option, None), f"cachectl cannot pin what `{option}` chooses")


def _report_unseen(request: Request, problem: str) -> None:
    if choices.is_replaying():
        choices.report(request, problem, Cause(_UNSUPPORTED, problem))
    else:
        session.warn(problem, f"{problem}, so the record is incomplete")
