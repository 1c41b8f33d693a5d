"""Describing generated code: a graph's wrapper, a Triton kernel's source, or a C++ kernel with its library."""

from __future__ import annotations

import re
from typing import Any

from cachectl.formats.common.directories import Flaw
from cachectl.formats.common.folder import Folder
from cachectl.formats.common.values import as_text
from cachectl.formats.inductor.keys import source_name, stem_of
from cachectl.formats.inductor.links import cpp_link

CHOSEN_TEMPLATE = "triton_tem_"  # the name of a kernel that max-autotune chose starts with this
_HEURISTIC = re.compile(r"^@triton_heuristics\.(\w+)", re.MULTILINE)
# The name of its binaries. For a user's own kernel, Inductor's `kernel_name` has a number added.
_KERNEL_NAME = re.compile(r"^@triton_heuristics\..*?^def (\w+)", re.MULTILINE | re.DOTALL)
_SIZE_HINTS = re.compile(r"size_hints=\{([^}]*)\}")
_ARCH = re.compile(r"DeviceProperties\(type='\w+',.*? cc=(?:(\d+)|'(\w+)')")
_BLOCK = re.compile(r"'(\w*BLOCK\w*)': 'constexpr'")
_PYTHON_BINDINGS = "// Python bindings to call"


def describe_code(key: str, folder: Folder, fields: dict[str, Any]) -> None:
    name = key.partition("/")[2]
    fields["mark"] = stem_of(key)[:16]
    if name.endswith(".py"):
        fields["links"] = (stem_of(key),)
        text = text_of(folder, name)
        if not fits_its_name(name, text):
            raise Flaw(f"{name} does not match the checksum in its name" if text else f"{name} is empty")
        fields.update(kernel_fields(text))
        return
    source = name.removesuffix(".so") + ".cpp"
    if ".main." not in name:
        fields["name"] = "cpu_probe"
    elif source in folder.stats:
        fields["links"] = (cpp_link(text_of(folder, source).partition(_PYTHON_BINDINGS)[0]),)
    if not folder.stats[name].st_size:
        raise Flaw(f"{name} is empty")


def fits_its_name(name: str, text: str) -> bool:
    return source_name(text) == stem_of(name) or is_template_candidate(text)


def is_template_candidate(text: str) -> bool:
    """Max-autotune hashes such a file's options into its name, so the name is no checksum."""
    heuristic, name = _HEURISTIC.search(text), kernel_fields(text).get("name")
    return bool(heuristic and heuristic[1] == "template" and name and not name.startswith(CHOSEN_TEMPLATE))


def is_wrapper(text: str) -> bool:
    """The Python module of a graph, which holds the text of each of its kernels too."""
    return "AsyncCompile()" in text and "def call(" in text


def text_of(folder: Folder, name: str) -> str:
    return folder.read(name, folder.stats[name].st_size).decode(errors="replace")


def kernel_fields(text: str) -> dict[str, Any]:
    if is_wrapper(text) or not (name := _KERNEL_NAME.search(text)):
        return {}
    sizes = _SIZE_HINTS.search(text)
    signature = sizes and re.sub(r"'(\w+?)_?': ", r"\1=", sizes[1])
    return {"name": as_text(name[1]), "signature": as_text(signature), "arch": arch_in(text)}


def arch_in(text: str) -> str | None:
    found = _ARCH.search(text)
    return found and as_text(found[2] or f"sm_{found[1]}")


def may_be_tuned_to(text: str, config: dict[str, Any]) -> bool:
    """Whether this is a Triton kernel that takes each of the config's block sizes."""
    heuristic = _HEURISTIC.search(text)
    if not (heuristic and kernel_fields(text)) or heuristic[1] == "template":
        return False
    return {name for name in config if "BLOCK" in name} <= set(_BLOCK.findall(text))
