"""Compile-once for tilelang: which entries a compile or a tuning leaves, and how they travel."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

import tilelang.cache
from tilelang.autotuner.tuner import AutoTuneImpl

from cachectl.bundle.reader import Bundle
from cachectl.errors import CachectlError
from cachectl.hooks.adapters.tilelang.places import places
from cachectl.hooks.adapters.tilelang.sweep import CALLBACKS, ROOTS_CALLBACKS, callbacks_of
from cachectl.hooks.distributed.protocol import Offer, build_once, part_of_a_round
from cachectl.hooks.explain.arguments import as_json
from cachectl.hooks.interruptions import as_hook
from cachectl.hooks.serve import changes
from cachectl.model.entry import Entry
from cachectl.operations.export import export
from cachectl.store.live import Live
from cachectl.store.locations import Locations
from cachectl.store.plan import Plan
from cachectl.util.scratch import scratch_directory, scratch_file

_DEFAULTS = {"compile_once": False, "compile_group": None, "compile_root": 0, "compile_timeout": None}


def compile_once(func: Any, build: Callable[[], Any], keywords: Mapping[str, Any]) -> Any:
    attributes = getattr(func, "attrs", None) or {}
    name = str(attributes["global_symbol"]) if "global_symbol" in attributes else "a kernel"
    return _once(_SharedCompile(name, build), {**_DEFAULTS, **keywords})


def share_compiles(jitted: Any, keywords: Mapping[str, Any]) -> Any:
    """Make each new specialisation of a `tilelang.jit` function, and each tuning of it, one round."""

    def compile(*args: Any, **kwargs: Any) -> Any:
        build = partial(type(jitted).compile, jitted, *args, **kwargs)
        return _once(_SharedCompile(_name_of(jitted), build), vars(jitted))

    vars(jitted).update(_DEFAULTS, **keywords, compile=compile)
    # tilelang runs the user's function before it compiles, and the other ranks wait for that too.
    for owner, step in ((jitted, "_infer_jit_mode"), (jitted.func, "parse_args")):
        if hasattr(owner, step):
            setattr(owner, step, partial(as_hook, _sharing_failure, jitted, getattr(owner, step)))
    _share_tunings()
    return jitted


def _sharing_failure(jitted: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except Exception as error:
        return _once(_SharedCompile(_name_of(jitted), partial(_raise, error)), vars(jitted))


def _raise(error: Exception) -> None:
    raise error


@cache
def _share_tunings() -> None:
    """`tilelang.autotune` comes later and from outside, so its class is patched. Other tuners are left alone."""
    stock = AutoTuneImpl.get_tunner

    @wraps(stock)
    def get_tunner(tuned: Any) -> Any:
        tuner = stock(tuned)
        if "compile_once" in vars(tuned.jit_impl):
            tuner.run = partial(_tune_once, tuned, tuner, tuner.run)
        return tuner

    AutoTuneImpl.get_tunner = get_tunner


def _tune_once(tuned: Any, tuner: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    shared = _SharedTuning(_name_of(tuned.jit_impl), tuner, partial(run, *args, **kwargs))
    return _once(shared, vars(tuned.jit_impl) | vars(tuned))  # the attributes may be set on either


def _once(shared: _SharedCompile | _SharedTuning, keywords: Mapping[str, Any]) -> Any:
    if not keywords["compile_once"]:
        return shared.build(None)
    return as_hook(
        build_once, shared, keywords["compile_group"], keywords["compile_root"], keywords["compile_timeout"]
    )


def _name_of(jitted: Any) -> str:
    return getattr(jitted.func, "__name__", "a kernel")


class _SharedEntry:
    """An offer names one entry by its key and its version."""

    name: str

    def lacks(self, offer: Offer) -> bool:
        here = _find(offer["key"])
        return here is None or _version(here) != offer["version"]

    def pack(self, offer: Offer) -> bytes:
        live = _live()
        with scratch_directory() as scratch:
            path = os.path.join(scratch, "bundle.parquet")
            entry = live.find("tilelang", offer["key"])
            if entry is None or not export(live, [entry], path).entries:
                raise CachectlError("its cache entry is gone or damaged")
            return Path(path).read_bytes()

    def unpack(self, bundle: bytes) -> None:
        live = _live()
        with scratch_file() as path:
            Path(path).write_bytes(bundle)
            plan = Plan("import", f"compile_once {self.name}", Bundle(path))
            assert plan.source
            for entry in plan.source.entries():
                here = live.find("tilelang", entry.key)
                if here is None or not live.cache_of(here).writable:
                    plan.add.append(entry)
                elif here.state != "ok" or _version(here) != _version(entry):  # all ranks must use one winner
                    plan.replace.append((live.with_digests([here])[0], entry))
            changes.apply(plan, *live.locations.caches)


class _SharedCompile(_SharedEntry):
    def __init__(self, name: str, build: Callable[[], Any]) -> None:
        self.name, self._build = name, build

    def build(self, offer: Offer | None) -> Any:
        return self._build()

    def offer(self, kernel: Any) -> Offer:
        return _kernel_offer(kernel)


class _SharedTuning(_SharedEntry):
    def __init__(self, name: str, tuner: Any, run: Callable[[], Any]) -> None:
        self.name, self._tuner, self._run = name, tuner, run

    def build(self, offer: Offer | None) -> Any:
        # The tuner calls these on threads of its own, and only where it really tunes.
        tuner, profiling = self._tuner, self._tuner.profile_args
        # A rank's callbacks may read its number, and must not change the key.
        setattr(tuner, ROOTS_CALLBACKS, (offer or {}).get("callbacks") or callbacks_of(tuner))
        vars(tuner).update(_inside_the_round(tuner, "jit_compile", "jit_elaborate"))
        callbacks = _inside_the_round(profiling, *CALLBACKS)
        tuner.profile_args = dataclasses.replace(profiling, **callbacks)
        if offer and offer.get("winner"):
            tuner.configs = partial(_only, offer["winner"], tuner.configs)
        return self._run()

    def offer(self, result: Any) -> Offer:
        keys = (key for key, known in list(self._tuner._memory_cache.items()) if key and known is result)
        entry = next((_find(places("autotuner", key)[0].key) for key in keys), None)
        if entry and entry.config == as_json(result.config):
            return _offer(entry) | {"callbacks": callbacks_of(self._tuner)}
        # Without hooks, a tuning with a `ref_prog` is not stored. So the winner's kernel goes, and its config.
        return _kernel_offer(result.kernel) | {"winner": result.config and repr(result.config)}


def _offer(entry: Entry) -> Offer:
    return {"key": entry.key, "version": _version(entry)}


def _version(entry: Entry) -> list[Any] | None:
    """A tuning's winner and the hash of its source, since its key stays the same after an edit to a helper."""
    return [entry.config, *entry.links[:1]] if entry.config else None


def _inside_the_round(owner: Any, *names: str) -> dict[str, Any]:
    return {name: part_of_a_round()(getattr(owner, name)) for name in names if getattr(owner, name, None)}


def _only(winner: str, configs: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    candidates = configs(*args, **kwargs) if callable(configs) else configs
    return [config for config in candidates if repr(dict(config)) == winner][:1] or candidates


def _kernel_offer(kernel: Any) -> Offer:
    for backend in tilelang.cache._dispatch_map.values():
        for key, known in list(backend._memory_cache.items()):
            if known is kernel and (entry := _find(places("kernels", key)[0].key)):
                return _offer(entry)
    raise CachectlError("tilelang did not save it; is its disk cache off, or read-only?")


def _live() -> Live:
    caches = tuple(place.cache for place in places("kernels", ""))
    return Live(Locations(caches, Locations.resolve().store), use_index=False)


def _find(key: str) -> Entry | None:
    entry = _live().find("tilelang", key)
    return entry if entry and entry.state == "ok" else None
