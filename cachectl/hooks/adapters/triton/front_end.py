"""Running Triton's front end by itself, and only once for the proof and the build that may follow."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import triton

from cachectl.hooks.adapters.triton import FRONT_END
from cachectl.hooks.serve.context import context
from cachectl.hooks.serve.probes import answer, ask_for
from cachectl.util.filesystem import write_all

_INVALID = "cachectl_template"  # a module's attribute must name a dialect


class _Template(NamedTuple):
    text: str
    generic_text: str | None  # None if no exact copy can be made
    constants: dict[Any, Any]  # the key holds only their texts
    options_read: dict[str, Any]


def run_front_end(src: Any, compile: Callable[[Any], Any], bindings: str | None) -> str:
    """The module's text. The next compile of `src` goes on from the module, or raises what the front end did.

    It goes through Triton's own `compile`, since the front end's arguments differ between releases.
    """
    # A thread holds a slot while it compiles a tuning's candidates ahead of the sweep.
    work = context.shared_work if context.has_slot else None
    earlier = work.modules.setdefault((src.hash(), bindings), []) if work else None

    def make(*args: Any, **kwargs: Any) -> Any:
        try:
            return src.make_ir(*args, **kwargs)
        except Exception as error:
            _set_next_result(src, partial(_raise, error))
            raise

    def make_and_stop(*args: Any, **kwargs: Any) -> None:
        if earlier is None or kwargs:
            module, text = make(*args, **kwargs), None
        else:
            module, text = _copy_or_make(src, make, args, earlier)
        _set_next_result(src, lambda: module)
        answer(FRONT_END, text or str(module))

    probe = copy.copy(src)
    probe.make_ir = make_and_stop
    text = ask_for(FRONT_END, lambda: compile(probe))
    if not isinstance(text, str):
        raise NotImplementedError("Triton compiled without its front end")
    return text


def _copy_or_make(
    src: Any, make: Callable[..., Any], args: tuple[Any, ...], earlier: list[_Template]
) -> tuple[Any, str | None]:
    """A tuning's candidates often differ only in options, such as `num_warps`, that the front end never reads.

    A compile changes its module, so each needs a copy. Returns the module, and its text if that is known.
    """
    options, ir_context = next((each for each in args if hasattr(each, "num_warps")), None), args[-1]
    template = next((each for each in earlier if _fits(each, src, options)), None)
    if template is None and options:
        read: dict[str, Any] = {}
        module = make(*(_watched(options, read) if each is options else each for each in args))
        earlier.append(template := _Template(str(module), _generic_text(module), src.constants, read))
    if template and template.generic_text:
        with suppress(Exception):
            if str(module := parse_module(template.generic_text, ir_context)) == template.text:
                return module, template.text
        earlier[earlier.index(template)] = template._replace(generic_text=None)
    return make(*args), None


def _fits(template: _Template, src: Any, options: Any) -> bool:
    with suppress(Exception):
        is_read_alike = all(getattr(options, name) == value for name, value in template.options_read.items())
        return is_read_alike and bool(template.constants == src.constants)
    return False


def _generic_text(module: Any) -> str | None:
    """Spoils the module. Only MLIR's generic form keeps every location, and only an invalid module prints in it."""
    with suppress(Exception):
        module.set_attr(_INVALID, triton._C.libtriton.ir.builder(module.context).get_bool_attr(True))
        return str(module).replace(f" {{{_INVALID} = true}}", "")
    return None


def _watched(options: Any, read: dict[str, Any]) -> Any:
    class Watched:
        def __getattribute__(self, name: str) -> Any:
            read[name] = getattr(options, name)
            return read[name]

    return Watched()


def parse_module(text: str, ir_context: Any) -> Any:
    with file_with(text) as path:
        module = triton._C.libtriton.ir.parse_mlir_module(path, ir_context)
    module.context = ir_context
    return module


@contextmanager
def file_with(text: str) -> Iterator[str]:
    """Triton's parsers take only paths."""
    with open(os.memfd_create("cachectl"), "wb", buffering=0) as file:
        write_all(file.fileno(), text.encode())
        yield f"/proc/self/fd/{file.fileno()}"


def _set_next_result(src: Any, result: Callable[[], Any]) -> None:
    def make_ir(*args: Any, **kwargs: Any) -> Any:
        del src.make_ir
        return result()

    src.make_ir = make_ir


def _raise(error: Exception) -> None:
    raise error
