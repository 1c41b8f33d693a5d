"""Linking a tuning's candidates with only the part of CUDA's math library that they call.

Triton parses the whole library for each kernel, and holds the GIL meanwhile. That takes 75 ms, and so limits a
process to about ten compiles a second on any number of cores.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from triton._C.libtriton import ir, llvm

from cachectl.hooks.adapters.triton.front_end import file_with, parse_module
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve.context import context

_FUNCTION_BODY = re.compile(r"^define .*?\n(?=}$)", re.MULTILINE | re.DOTALL)
_PREDECESSORS = re.compile(r"^([\w.]+): +; preds = (.*)", re.MULTILINE)


def link(original: Hook, module: Any, paths: list[str]) -> Any:
    work = context.shared_work if context.has_slot else None
    if not (work and len(paths) == 1 and os.path.basename(paths[0]).startswith("libdevice.")):
        return original(module, paths)
    called = [
        each.name for each in module.get_functions() if each.is_declaration() and each.name[:5] == "__nv_"
    ]
    with work.lock:
        if (key := (paths[0], *called)) not in work.excerpts:
            work.excerpts[key] = None
            with suppress(Exception):
                work.excerpts[key] = _excerpt(original, paths[0], called)
    if not (excerpt := work.excerpts[key]):
        return original(module, paths)
    with file_with(excerpt) as path:
        return original(module, [path])


def _excerpt(link: Hook, library: str, called: list[str]) -> str | None:
    """None unless linking it gives the same text as linking the whole library."""

    def linked(path: str) -> str:
        ir.load_dialects(ir_context := ir.context())
        callers = parse_module("".join(f"llvm.func @{name}()\n" for name in called), ir_context)
        module = llvm.to_module(callers, llvm_context := llvm.context())
        link(module, [path])
        text = str(module)
        del module, llvm_context  # in this order
        return text

    wanted = linked(library)
    excerpt = wanted.replace("\ndefine internal ", "\ndefine ")
    with file_with(excerpt) as path:
        bodies = zip(_FUNCTION_BODY.findall(wanted), _FUNCTION_BODY.findall(linked(path)), strict=True)
    excerpt = _FUNCTION_BODY.sub(lambda body: body[0] + "".join(_reorderings(*next(bodies))), excerpt)
    with file_with(excerpt) as path:
        return excerpt if linked(path) == wanted else None


def _reorderings(wanted: str, parsed: str) -> Iterator[str]:
    """Parsing a function's text changes the order of each block's predecessors, which the optimiser follows."""
    for (label, right), (_, got) in zip(
        _PREDECESSORS.findall(wanted), _PREDECESSORS.findall(parsed), strict=True
    ):
        if right != got:
            positions = (str(right.split(", ").index(block)) for block in got.split(", "))
            yield f"uselistorder label %{label}, {{ {', '.join(positions)} }}\n"
