"""Recording and pinning a kernel's winner, at its first launch. Only modes `record` and `replay` import this.

By then the graph is saved with the kernel's own candidates. A pin changes only the tuner's launchers, which are
never pickled, so no other job meets it in a graph.
"""

from __future__ import annotations

import copy
import os
from functools import partial, wraps
from pathlib import Path
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor.runtime import hints, triton_heuristics

from cachectl.hooks.adapters.inductor import choices
from cachectl.hooks.adapters.inductor.record_names import name_of_kernel
from cachectl.hooks.adapters.inductor.tuner import (
    cache_of,
    compile_launcher,
    config_of,
    give_a_cache,
    replay_fact,
    request_of,
)
from cachectl.hooks.explain import Cause
from cachectl.hooks.interruptions import as_framework_call
from cachectl.hooks.patching import Hook, protected
from cachectl.hooks.serve import hook_store, tracking
from cachectl.hooks.serve.probes import answer, ask_for
from cachectl.hooks.serve.serving import serve
from cachectl.hooks.serve.tuning import Winner
from cachectl.hooks.session import session
from cachectl.model.entry import Entry
from cachectl.runs.choices import is_same_config

_WITH_A_FIXED_LIST = ("USER_AUTOTUNE", "TEMPLATE", "FIXED")  # Inductor tries no other configs for these
_CONFIGS = "the configs of an Inductor kernel"

# By tuner.
_settled: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()  # its launchers after its first launch
_before_pin: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def watching_first_launch(original: Hook) -> Hook:
    """Later launches pass the hooks' own guards by, since a benchmark may be timing them."""
    first_launch = protected(original, _first_launch)

    @wraps(original)
    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        # Inductor gives a kernel new launchers when another graph has it too.
        is_settled = _settled.get(tuner) == tuner.launchers and not choices.is_building_graph()
        return (original if is_settled else first_launch)(tuner, *args, **kwargs)

    return run


def forget() -> None:
    for tuner, launchers in list(_before_pin.items()):
        _use(tuner, launchers)
    _before_pin.clear()
    _settled.clear()


def _use(tuner: Any, launchers: list[Any]) -> None:
    tuner.launchers, tuner._cached_launcher = launchers, None


def _first_launch(original: Hook, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    is_only_timed = choices.is_building_graph() and not choices.builds_winners_in()
    if is_only_timed or tuner.triton_interpret or not choices.needs_every_choice():
        return original(tuner, *args, **kwargs)
    if not tuner.launchers:
        as_framework_call(tuner.precompile)()
    has_a_choice = _has_a_choice(tuner)
    is_pinned = choices.is_replaying() and _replay(tuner, has_a_choice)
    result = original(tuner, *args, **kwargs)
    with session.warn_on_failure():  # an error from here would have the kernel launched again
        _settled[tuner] = list(tuner.launchers)
        # With another compiler a reduction may need more registers, and get a second config.
        matters = has_a_choice or is_pinned or tuner.heuristic_type.name == "REDUCTION"
        if matters and len(tuner.launchers) == 1:
            _keep(tuner)
    return result


def _has_a_choice(tuner: Any) -> bool:
    """Also if it was made earlier, so that the tuner has only its winner."""
    cache, own_list = cache_of(tuner), triton_heuristics.hash_configs([tuner.launchers[0].config])
    return (
        _will_tune(tuner)
        or _descends(tuner)
        or tuner in _before_pin
        or (tuner.autotune_cache_info or {}).get("autotune_cache_state") == "hit"
        or bool(cache and cache.configs_hash != own_list)
    )


def _will_tune(tuner: Any) -> bool:
    config, meta = tuner.launchers[0].config, tuner.inductor_meta
    return (
        len(tuner.launchers) > 1
        or (_descends(tuner) and not getattr(config, "found_by_coordesc", False))
        or bool(meta.get("combo_tuning_groups") and not getattr(config, "found_by_combo_autotune", False))
    )


def _descends(tuner: Any) -> bool:
    may_descend = getattr(tuner, "_should_coordesc_tune", tuner.heuristic_type.name not in _WITH_A_FIXED_LIST)
    return bool(tuner.inductor_meta.get("coordinate_descent_tuning") and may_descend)


def _replay(tuner: Any, has_a_choice: bool) -> bool:
    will_tune = _will_tune(tuner)
    if will_tune:
        give_a_cache(tuner)
    kernel = _Kernel(tuner)
    found = choices.find_pin(kernel, kernel.request.id)
    pinned = choices.replay(kernel, found) if has_a_choice or not isinstance(found, Cause) else None
    if pinned is None:
        return False
    _before_pin.setdefault(tuner, tuner.launchers)
    _use(tuner, [pinned.prepared.native])
    if will_tune:
        with session.warn_on_failure():
            _store_if_absent(tuner, pinned.source)
    return True


def _store_if_absent(tuner: Any, source: Entry) -> None:
    """So that the cache holds a whole build, as after a tuning. A winner that it has already stays."""
    request, (launcher,) = request_of(tuner), tuner.launchers
    if not (request.id and request.places[0].cache.writable):
        return
    with serve(request, partial(hook_store.find, request.places[0]), may_fetch=lambda: False) as stored:
        if stored is None:
            # torch's own remote cache may have a winner too.
            local_only = copy.copy(cache_of(tuner))
            local_only.remote_cache = None
            local_only.save(launcher.config, 0, _descends(tuner), launcher.cache_hash)
            session.log("needed", id=request.id)
            tracking.record_build(request, gpu=source.gpu, sm_count=None, **replay_fact(tuner))


def _keep(tuner: Any) -> None:
    request, name, config = request_of(tuner), name_of_kernel(tuner), config_of(tuner.launchers[0].config)
    stored = hook_store.find(request.places[0]) if request.id else None
    is_stored = bool(stored and is_same_config(stored.config or {}, config))
    if is_stored:
        tracking.record_hit(request, stored, **replay_fact(tuner))
    choices.keep(request, name, config, is_stored)
    if choices.is_building_graph():
        choices.hold(name, config)


class _Kernel:
    """A winner's `native` is its Triton config, and once it is prepared its launcher."""

    signature: str | None = None

    def __init__(self, tuner: Any) -> None:
        self._tuner, self.request, self.name = tuner, request_of(tuner), name_of_kernel(tuner)

    def decode(self, config: dict[str, Any]) -> tuple[Winner, bool]:
        tuner = self._tuner
        native = _among([launcher.config for launcher in tuner.launchers], config)
        if native is None and tuner.heuristic_type.name in _WITH_A_FIXED_LIST:
            native = _among(_all_configs(tuner), config)
        elif native is None:
            native = _within_limits(triton_heuristics.config_from_dict(config), tuner)
        return Winner({"kwargs": config}, None, native), native is not None

    def prepare(self, winner: Winner) -> Winner:
        if winner.native is None:
            return winner
        ready = [launcher for launcher in self._tuner.launchers if launcher.config is winner.native]
        launcher = ready[0] if ready else compile_launcher(self._tuner, winner.native)
        return winner._replace(native=_as_final(launcher))


def _as_final(launcher: Any) -> Any:
    """A copy that Inductor tunes no further. The original's config is shared with what a graph pickles."""
    final = FunctionType(
        launcher.__code__, launcher.__globals__, None, launcher.__defaults__, launcher.__closure__
    )
    vars(final).update(vars(launcher), config=copy.copy(launcher.config))
    vars(final)["config"].found_by_coordesc = vars(final)["config"].found_by_combo_autotune = True
    return final


def _among(configs: list[Any], wanted: dict[str, Any]) -> Any:
    return next((each for each in configs if config_of(each) == wanted), None)


def _within_limits(config: Any, tuner: Any) -> Any:
    """A kernel leaves its masks out if its size is a multiple of the largest block."""
    is_valid = config.kwargs.keys() == tuner.launchers[0].config.kwargs.keys() and all(
        value <= hints.TRITON_MAX_BLOCK.get(name.partition("BLOCK")[0], value)
        for name, value in config.kwargs.items()
    )
    return config if is_valid else None


def _all_configs(tuner: Any) -> list[Any]:
    """A cached winner takes the place of the list, which only the kernel's source still has."""
    path = tuner.filename if os.path.exists(tuner.filename) else tuner._reload_kernel().filename
    run_source = partial(exec, compile(Path(path).read_text(), path, "exec"), {"__file__": path})
    return list(ask_for((_CONFIGS, tuner.inductor_meta["kernel_name"]), run_source))


def show_configs(original: Hook, configs: Any, filename: Any, meta: Any, *args: Any, **kwargs: Any) -> Any:
    answer((_CONFIGS, meta.get("kernel_name")), configs)
    return original(configs, filename, meta, *args, **kwargs)
