"""The program that a kernel's source gives now, from Triton's own front end."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import triton

from cachectl.formats.triton.format import locations_digest, program_digest, under_key
from cachectl.hooks.adapters.triton import KERNEL_KEY
from cachectl.hooks.adapters.triton.closed_kernels import bindings_of
from cachectl.hooks.explain import SOURCE_CHANGED, UNPROVED, Cause
from cachectl.hooks.explain.texts import short_hash
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.probes import ask_for
from cachectl.hooks.serve.request import Request
from cachectl.hooks.serve.serving import changed_source
from cachectl.hooks.session import session
from cachectl.model.entry import PROGRAM_ID, Entry, Files
from cachectl.store.facts import proofs
from cachectl.util.filesystem import can_create


def debugging_switch() -> str | None:
    """The switch that makes Triton build something else than the source says, under the same key."""
    if triton.knobs.compilation.override:
        name = "TRITON_KERNEL_OVERRIDE"
    elif getattr(triton.knobs.runtime, "add_stages_inspection_hook", None):  # from 3.6
        name = "add_stages_inspection_hook"
    else:
        return None
    session.has_met_debugging_switch = True
    return f"{name} is set"


class KernelProgram:
    def __init__(self, request: Request, src: Any, options: Any, compile: Callable[[Any], Any]) -> None:
        """`compile` is Triton's own function, with all arguments but the source."""
        self._request, self._src, self._compile = request, src, compile
        self._override = options.get("ir_override") if isinstance(options, dict) else None
        self.text: str | None = None  # of its module, once the front end has run for a proof or a build
        self._error: Exception | None = None
        request.program_id, request.find_outdated = self.id, self._find_outdated
        request.needs_hooks = bool(self._override)
        request.alias = cache(self._alias)
        request.copy_of = lambda files: under_key(request.places[0].key, files)

    def id(self) -> str | None:
        """None if the source does not compile. The job meets that error when it builds the kernel."""
        return self._id

    @cached_property
    def _id(self) -> str | None:
        try:
            digest = self._digest()
            return short_hash(digest, Path(self._override).read_bytes()) if self._override else digest
        except Exception as error:
            self._error = error
            return None

    def _find_outdated(self, entry: Entry, files: Files) -> Cause | None:
        stored = entry.program_id if self._override else entry.fact(PROGRAM_ID)
        if stored is None:
            return Cause(UNPROVED, "the stored entry does not hold its program", entry)
        if self.id() is None:
            return Cause(SOURCE_CHANGED, f"it no longer compiles ({type(self._error).__name__})", entry)
        return None if stored == self.id() else changed_source(self._request, entry)

    def _alias(self) -> str | None:
        """Its program, lines and columns, and all of Triton's key but the source."""
        if self._override or self.id() is None:
            return None
        sourceless = copy.copy(self._src)
        sourceless.hash = lambda: ""
        rest_of_key = ask_for(KERNEL_KEY, lambda: self._compile(sourceless))
        return short_hash(self.id(), locations_digest(self.module_text()), rest_of_key)

    def _digest(self) -> str:
        """A recorded result stands only for a kernel that can read nothing but the bindings that it was made with."""
        request, in_this_tuning = self._request, context.shared_work.programs if context.shared_work else {}
        where, native_id, bindings = request.places[0].cache, request.native_id, self._bindings
        recorded = None
        with session.warn_on_failure():
            recorded = bindings and proofs.recall(where, native_id, bindings)
        if self.text is None and (known := recorded or in_this_tuning.get(native_id)):
            if isinstance(known, Exception):
                raise known
            return known
        try:
            digest = in_this_tuning[native_id] = program_digest(self.module_text())
        except Exception as error:
            in_this_tuning[native_id] = error
            raise
        if bindings and digest != recorded and can_create(where.path):
            with session.warn_on_failure():
                proofs.remember(where, native_id, bindings, digest)
        return digest

    @cached_property
    def _bindings(self) -> str | None:
        return bindings_of(self._src)

    def module_text(self) -> str:
        """Runs the front end, unless that has been done. The build then goes on from there."""
        from cachectl.hooks.adapters.triton.front_end import run_front_end

        if self._error:
            raise self._error
        if self.text is None:
            started = time.monotonic()
            try:
                self.text = run_front_end(self._src, self._compile, self._bindings)
            except Exception as error:
                self._error = error
                raise
            self._request.front_end_seconds = time.monotonic() - started
        return self.text
