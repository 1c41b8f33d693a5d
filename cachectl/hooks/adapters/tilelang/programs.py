"""What a tilelang kernel is compiled from, apart from tilelang's keys.

A tuning's key covers only the tuned function's text, so it finds old code after an edit to a helper.
And both kinds of key hold `out_idx`, whose negative indexes tilelang rewrites in the program's own list at
the first compile or load. So one program has several keys, depending on what ran before it.
"""

from __future__ import annotations

import re
from functools import cached_property
from itertools import product
from typing import Any

from cachectl.hooks.request.texts import short_hash, stable_repr

_FRAME = re.compile(r"at [^\n]*?:\d+ in ")  # a device assertion's message holds paths and lines
_OUTPUTS_SPELT_EVERY_WAY = 4
ATTRIBUTE = "_cachectl_program"


class Program:
    def __init__(self, func: Any, keywords: dict[str, Any] | None = None) -> None:
        """`keywords` are those of the compile, where they are known."""
        self.func, self._keywords = func, keywords

    @cached_property
    def _script(self) -> str:
        return str(self.func.script(show_meta=True))

    def script(self, **options: Any) -> str:
        """With this method a `Program` can replace its function in tilelang's key, which saves printing it."""
        return self._script

    @cached_property
    def digest(self) -> str:
        return short_hash(_FRAME.sub("", self._script))

    @cached_property
    def options(self) -> dict[str, str] | None:
        if self._keywords is None:
            return None
        passes = {
            getattr(name, "value", name): v for name, v in (self._keywords.get("pass_configs") or {}).items()
        }
        outputs = self._keywords.get("out_idx")
        given = {"out_idx": self._positive([outputs] if isinstance(outputs, int) else outputs or [])}
        given["compile_flags"] = self._keywords.get("compile_flags") or []
        return {str(name): stable_repr(value) for name, value in (given | passes).items() if value != []}

    def _positive(self, out_idx: Any) -> list[int]:
        return [int(index) % len(self.func.params) for index in out_idx]

    def other_spellings(self, out_idx: Any) -> list[list[int]]:
        """Lists that name the same outputs. Only a list is ever rewritten."""
        if type(out_idx) is not list or not all(
            -len(self.func.params) <= i < len(self.func.params) for i in out_idx
        ):
            return []
        choices = [(index, index - len(self.func.params)) for index in self._positive(out_idx)]
        spellings = (
            product(*choices) if len(choices) <= _OUTPUTS_SPELT_EVERY_WAY else zip(*choices, strict=True)
        )
        return [list(spelling) for spelling in spellings if list(spelling) != out_idx]

    def traits(self) -> dict[str, Any]:
        return {"program": self.digest, "options": self.options}


class Traced(BaseException):
    """Stops a compile once its program is known."""

    def __init__(self, program: Program) -> None:
        self.program = program


def program_of(kernel: Any) -> Program:
    return getattr(kernel, ATTRIBUTE, None) or Program(kernel.prim_func)
