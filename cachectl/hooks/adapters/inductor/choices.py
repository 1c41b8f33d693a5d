"""What follows each of Inductor's choices: it is pinned or recorded, and noted for the entry that is being built."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from cachectl.hooks.explain import Cause
from cachectl.hooks.replay.held import HeldChoice
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.tuning import RecordName, Winner
from cachectl.hooks.session import session
from cachectl.model.entry import Entry
from cachectl.runs.choices import EVENT, Choice
from cachectl.runs.settings import current_op

if TYPE_CHECKING:
    from cachectl.hooks.replay.known_tunings import Named, Pin
    from cachectl.hooks.replay.pinning import Pinnable, Pinned


@dataclass
class Made:
    """The choices that went into one graph or function."""

    choices: list[HeldChoice] = field(default_factory=list)
    is_complete: bool = True


class _Building(threading.local):
    graph: Made | None = None


_building = _Building()
_by_compile: defaultdict[object, Made] = defaultdict(Made)
_reported: set[str] = set()  # a model asks for one choice in each of its layers


def is_replaying() -> bool:
    return "replay" in session.settings.modes


def needs_every_choice() -> bool:
    return is_replaying() or "record" in session.settings.modes


def made_for_function() -> Made:
    return _by_compile[torch._guards.CompileContext.current_compile_id()]


def is_building_graph() -> bool:
    return _building.graph is not None


def builds_winners_in() -> bool:
    """Whether kernels are tuned while their graph is built, so that it has no other configs."""
    config = torch._inductor.config
    return bool(config.cpp_wrapper or config.triton.autotune_at_compile_time)


@contextmanager
def collecting() -> Iterator[Made]:
    """For the build of a graph. Mode `track` does not see a kernel that has a cached winner."""
    made = Made(is_complete=needs_every_choice() or not builds_winners_in())
    outer, _building.graph = _building.graph, made
    try:
        yield made
    finally:
        _building.graph = outer
    if torch._functorch.config.bundled_autograd_cache:
        made_for_function().choices += made.choices
        made_for_function().is_complete &= made.is_complete


def hold(name: RecordName, config: dict[str, Any]) -> None:
    made = _building.graph or made_for_function()
    made.choices.append(HeldChoice(name.kernel, name.key, name.candidates, config))


def find_pin(tuning: Named, entry_id: str | None = None) -> Pin | Cause:
    from cachectl.hooks.replay.pinning import pins_for_now

    return pins_for_now().find(tuning, entry_id)


def replay(tuning: Pinnable, found: Pin | Cause) -> Pinned | None:
    from cachectl.hooks.replay.pinning import apply_pin

    pinned = apply_pin(tuning, found)
    report(tuning.request, tuning.name, pinned if isinstance(pinned, Cause) else pinned.source)
    return None if isinstance(pinned, Cause) else pinned


def report(request: Request, name: object, outcome: Entry | Cause) -> None:
    """`outcome` is the source of a pin, or the reason for a fallback."""
    from cachectl.hooks.replay.pinning import report_fallback, report_pinned

    if not isinstance(outcome, Cause):
        if _is_new("pinned", name):
            report_pinned(request, outcome)
    elif _is_new("fallback", name) or session.settings.strict:  # torch may swallow the error and ask again
        report_fallback(request, outcome)


def keep(request: Request, name: RecordName, config: dict[str, Any], is_stored: bool = False) -> None:
    """In mode `record` or `replay`: the job runs with this config."""
    if needs_every_choice() and _is_new("kept", name, config):
        log(request, name, config, is_stored)
        if not is_replaying():
            from cachectl.hooks.replay.recording import record_winner

            record_winner(request, name, Winner({"kwargs": config}, None, None), {"kwargs": config})


def log(
    request: Request, name: RecordName, config: dict[str, Any], is_stored: bool, contended: bool | None = None
) -> None:
    """So that this run can be replayed and compared."""
    gpu, producer = request.gpu(), request.compiler_traits()["producer"]
    choice = Choice(name.kernel, name.key, {"kwargs": config}, name.candidates, is_stored)
    choice = choice._replace(gpu=gpu and gpu.name, producer=producer, contended=contended)
    session.log(EVENT, **request.fields(), choice=choice._asdict())


def _is_new(*what: object) -> bool:
    text = repr((session.run, session.settings.modes, current_op(), what))
    is_new = text not in _reported
    _reported.add(text)
    return is_new
