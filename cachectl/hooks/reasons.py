"""Why something was not in the cache, found by comparing it with the nearest thing that is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from cachectl.entry import Entry
from cachectl.hooks.work import Cause, Work

FIRST_TIME = Cause("first time")
_UNNAMED = "main"  # most tilelang kernels, so the name alone says nothing
# The first that differs is the reason.
_TRAITS = (
    ("target", "other GPU", "it is cached for {old}"),
    ("producer", "compiler changed", "it is cached for {old}"),
    ("build", "compiler changed", "it is cached for another build of the same release"),
    ("toolchain", "compiler changed", "it is cached for other compiler tools or settings"),
    ("source", "source changed", None),
    ("candidates", "source changed", "the list of configs differs"),
    ("variant", "new shape", "an argument is aligned differently, or an option differs"),
)
_ELSEWHERE = Cause("source changed", "an option, or code that it uses, differs")


def explain(work: Work, traits: dict[str, Any], known: Iterable[Entry]) -> Cause:
    peers = [entry for entry in known if _is_peer(work, entry)]
    same_call = [entry for entry in peers if _arguments(entry) == work.arguments]
    if same_call:
        differences = min((_differences(traits, entry) for entry in same_call), key=len)
        return differences[0] if differences else _ELSEWHERE
    # Entries made without hooks have no arguments to compare, but do say what they were built by and for.
    if peers and all(others := [_differences(traits, entry) for entry in peers]):
        nearest = min(others, key=len)[0]
        if nearest.reason in ("other GPU", "compiler changed") and not any(entry.function for entry in peers):
            return nearest
    return Cause("new shape") if peers else FIRST_TIME


def _is_peer(work: Work, entry: Entry) -> bool:
    if entry.kind != work.kind or entry.id == work.id:
        return False
    if entry.function or work.name == _UNNAMED:
        return entry.function is not None and entry.function == work.function
    return entry.name == work.name


def _arguments(entry: Entry) -> str | None:
    return entry.arguments if entry.function else entry.signature


def _differences(traits: dict[str, Any], entry: Entry) -> list[Cause]:
    """What is unknown on either side is no difference."""
    native = {"producer": entry.producer, "target": entry.arch and entry.arch.removesuffix("a")}
    if entry.family == "flaggems":
        native["target"] = entry.gpu
    causes = []
    for name, reason, detail in _TRAITS:
        old, new = entry.fact(name) or native.get(name), traits.get(name)
        if old and new and old != new:
            causes.append(Cause(reason, detail and detail.format(old=old)))
    return causes
