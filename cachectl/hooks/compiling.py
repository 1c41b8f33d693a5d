"""Compiling each key once, however many processes miss on it together.

A framework has one function that looks up, compiles and saves. It is called as it is, and stopped at the
point where it would compile. Then the key is locked, and it is called again.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from cachectl.entry import Entry
from cachectl.hooks import shelf, tracking
from cachectl.hooks.work import Place, Work, within
from cachectl.warmup.slots import compile_slot

T = TypeVar("T")


class Absent(BaseException):
    """Stops the framework before it compiles. No `Exception`, which the framework might catch."""


@dataclass
class Request:
    work: Work
    building: bool = False
    found: tuple[Place, Entry | None] | None = None

    def consult(self, places: list[Place], load: Callable[[], T | None]) -> T | None:
        """For the adapter to call where the framework reads its disk cache."""
        self.work.places = places
        if self.building:
            return None
        place, entry = shelf.inspect(self.work)
        if (
            self.work.damage
            or self.work.outdated
            or (loaded := tracking.load_or_bypass(self.work, load)) is None
        ):
            raise Absent
        self.found = place, entry
        return loaded

    def report_hit(self) -> None:
        if self.found:
            tracking.hit(self.work, *self.found)

    def before_compile(self, why_unasked: str) -> None:
        """For the adapter to call where the framework is sure to compile, whatever its cache said."""
        if not self.building:
            self.work.not_cacheable = why_unasked
            raise Absent


def obtain(work: Work, call: Callable[[], T]) -> T:
    request = Request(work)
    with within(request=request):
        found = _look(request, call)
        if not found:
            with shelf.key_lock(work):
                # A released lock proves nothing: its holder may have failed, or been killed.
                found = _look(request, call) or [_build(request, call)]
    tracking.label_kernel(found[0], work)
    return found[0]


def _look(request: Request, call: Callable[[], T]) -> list[T]:
    if request.work.not_cacheable:
        return []
    try:
        result = call()
    except Absent:
        return []
    request.report_hit()
    if not (request.found or request.work.sweep):
        tracking.needed(result)  # it came from memory
    return [result]


def _build(request: Request, call: Callable[[], T]) -> T:
    request.building = True
    with compile_slot(), tracking.miss(request.work) as miss:
        shelf.set_aside_unusable(request.work)
        result = call()
    tracking.made(request.work)
    tracking.revise_reason(request.work, miss)
    return result
