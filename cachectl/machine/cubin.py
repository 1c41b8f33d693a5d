"""The registers, stack and shared memory that a cubin states for its kernels, as `cuobjdump -res-usage` does."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from cachectl.machine.elf import Section, sections

# A 64-bit ELF header whose `e_machine` is CUDA's.
_IMAGE = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\x00", re.DOTALL)
_SYMBOL = struct.Struct("<IxB18x")  # `st_name` and `st_other`
_IS_KERNEL = 0x10  # in `st_other`; the functions that kernels call lack it
_SIZED = 4  # the one format of attribute whose value follows its four-byte header
_MIN_STACK_SIZE, _REGISTER_COUNT = 0x12, 0x2F
_UNBOUNDED = 0xFFFFFFFF  # the stack of a kernel that recurses


class KernelUsage(NamedTuple):
    symbol: str
    registers: int | None  # per thread
    stack_bytes: int | None  # per thread: spilled registers and local arrays
    static_shared_bytes: int  # per block, without what a launch adds


def kernels_in(binary: bytes) -> list[KernelUsage]:
    """The kernels of a cubin, or of all cubins inside a fat binary or library.

    Empty if any of them is damaged or compressed, since the others would understate the usage.
    """
    try:
        return [kernel for image in _IMAGE.finditer(binary) for kernel in _kernels(binary, image.start())]
    except (ValueError, IndexError, struct.error):
        return []


def _kernels(binary: bytes, start: int) -> Iterator[KernelUsage]:
    table = sections(binary, start)
    by_name = {section.name: section for section in table}
    if b".nv.info" not in by_name or b".symtab" not in by_name:
        return
    values = dict(_attributes(_contents(binary, by_name[b".nv.info"])))
    symbols = by_name[b".symtab"]
    names = _contents(binary, table[symbols.link])
    for number, (offset, flags) in enumerate(_SYMBOL.iter_unpack(_contents(binary, symbols))):
        if flags & _IS_KERNEL and (_REGISTER_COUNT, number) in values:
            name = names[offset : names.index(b"\0", offset)]
            shared, stack = by_name.get(b".nv.shared." + name), values.get((_MIN_STACK_SIZE, number))
            yield KernelUsage(
                name.decode(errors="replace"),
                values[_REGISTER_COUNT, number],
                None if stack == _UNBOUNDED else stack,
                shared.end - shared.start if shared else 0,
            )


def _contents(binary: bytes, section: Section) -> bytes:
    if section.end > len(binary):
        raise ValueError("is cut short")
    return binary[section.start : section.end]


def _attributes(info: bytes) -> Iterator[tuple[tuple[int, int], int]]:
    """The values in the section `.nv.info`, by attribute and the number of the function's symbol."""
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        if form == _SIZED and attribute in (_MIN_STACK_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack_from("<II", info, position + 4)
            yield (attribute, symbol), value
        position += 4 + (size if form == _SIZED else 0)
