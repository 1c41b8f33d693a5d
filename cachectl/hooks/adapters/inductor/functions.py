"""Traced functions, which name their graphs. Without its function a graph is traced again, but not compiled again.

So a function that is absent, or that cannot be proved, counts as no miss. Nor does one that torch refuses to
cache, since no warm-up could cure that. The report names it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from cachectl.formats.inductor import FUNCTION, OPERATORS
from cachectl.formats.inductor.keys import function_key
from cachectl.hooks.adapters.inductor import (
    choices,
    directories,
    dynamo_state,
    extensions,
    holders,
    library_programs,
    programs,
)
from cachectl.hooks.adapters.inductor.reasons import shown_reason
from cachectl.hooks.adapters.inductor.requests import (
    frame_number,
    name_after_function,
    new_request,
    place,
    record_needed,
)
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import hook_store, tracking
from cachectl.hooks.serve.context import context, within
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import find_or_fetch
from cachectl.hooks.session import session
from cachectl.model.entry import NEEDS_HOOKS


class Trace(NamedTuple):
    """What Dynamo has handed over for one function."""

    runs_foreign_code: bool = False  # then only tracing it again shows what it does
    operators: str = ""
    is_on_cpu: bool = False
    is_dynamic: bool = False
    holds_choices: bool = False  # then mode `record` or `replay` must see them being made

    @property
    def is_passed_over(self) -> bool:
        return self.runs_foreign_code or self.holds_choices


_by_key: dict[str, Trace] = {}  # it is saved once its backward graph is compiled, which may be much later
_by_frame: dict[object, Trace] = {}
_choices_by_key: dict[str, choices.Made] = {}


def current_trace() -> Trace:
    return _by_frame.get(frame_number(), Trace())


def try_load(original: Hook, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    directories.leave_if_debugging()
    traced = getattr(module, "gm", module)
    trace = _by_frame[frame_number()] = Trace(
        extensions.runs_foreign_code(traced, inputs),
        " ".join(extensions.custom_operators_in(traced)),
        any(torch.is_tensor(each) and each.device.type == "cpu" and each.dim() for each in inputs),
        any(isinstance(each, torch.SymInt | torch.SymFloat) for each in inputs),
    )
    dynamo_state.note_trace()
    with within(call=trace):
        return original(module, inputs, *args, **kwargs)


def make_key(original: Hook, module: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(module, *args, **kwargs)
    except Exception as error:
        with session.warn_on_failure():
            _report_bypass(shown_reason(error, getattr(module, "gm", module)))
        raise


def _report_bypass(reason: str) -> None:
    request = new_request(FUNCTION, "a function", None)
    name_after_function(request, None)
    message = f"{request.label} is traced again at every start, since torch does not cache it: {reason}"
    session.log("warning", message=message)


def _request(key: str) -> tuple[Request, programs.GraphProgram]:
    request = new_request(FUNCTION, None, place(function_key(key)))
    name_after_function(request, None)
    request.call = key
    return request, programs.GraphProgram(request, _holds_graphs() and _by_key.get(key, Trace()).is_on_cpu)


def _holds_graphs() -> bool:
    return bool(torch._functorch._aot_autograd.autograd_cache.should_bundle_autograd_cache())


def look_up(original: Hook, key: str, local: bool, *args: Any, **kwargs: Any) -> Any:
    directories.leave_if_read_only(directories.TRITON)  # a function may hold its graphs
    # Without a trace, the program is loading an artifact of its own.
    trace = context.call if isinstance(context.call, Trace) else Trace()
    _by_key[key], _choices_by_key[key] = trace, choices.made_for_function()
    request, _ = _request(key)
    if trace.runs_foreign_code:
        _keep_from_other_jobs(request, trace)
        return None
    entry = find_or_fetch(request) if local else None
    programs.follow_key(key, request)
    if entry and isinstance(context.call, Trace) and holders.must_trace_again(entry):
        _by_key[key] = _by_frame[frame_number()] = trace._replace(holds_choices=True)
        record_needed(request)
        return None
    result = None if request.outdated else original(key, local, *args, **kwargs)
    if result:
        holders.account_for(request, entry)
    if entry and result and _holds_graphs():
        library_programs.learn_from(entry)
        tracking.record_hit(request, entry)
    elif entry:
        record_needed(request)
    return result


def _keep_from_other_jobs(request: Request, trace: Trace) -> None:
    """A job without hooks may have stored the function, and its files need not show the operators."""
    with session.warn_on_failure():
        if (entry := hook_store.find(request.places[0])) and not entry.fact(NEEDS_HOOKS):
            hook_store.record_facts(
                request.places[0].cache, entry, {NEEDS_HOOKS: True, OPERATORS: trace.operators}
            )


def save(original: Hook, key: str, *args: Any, **kwargs: Any) -> Any:
    trace, made = _by_key.get(key, Trace()), _choices_by_key.get(key, choices.Made(is_complete=False))
    if made.choices and choices.is_replaying():  # other jobs would find the pins in it
        trace = trace._replace(holds_choices=True)
    if trace.is_passed_over:
        with within(call=trace):  # torch must still note it for `save_cache_artifacts`
            return original(key, *args, **kwargs)
    request, program = _request(key)
    request.use_key_for(programs.program_in_key(key))
    extended = hook_store.find(request.places[0])
    result = original(key, *args, **kwargs)
    if hook_store.find(request.places[0]) is None:
        _report_bypass("saving it failed")
        return result
    libraries = library_programs.used_in_this_compile() if _holds_graphs() else []
    facts = program.facts(libraries, extended) | holders.facts(made, extended)
    session.log("needed", id=request.id)
    tracking.record_build(request, overrules=extended is not None, **facts)
    return result


def write(original: Hook, *args: Any, **kwargs: Any) -> None:
    if not (isinstance(context.call, Trace) and context.call.is_passed_over):
        original(*args, **kwargs)
