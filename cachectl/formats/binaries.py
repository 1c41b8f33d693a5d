"""Looking into ELF files, cubins and pickles without loading them."""

from __future__ import annotations

import hashlib
import re
import struct
from typing import NamedTuple

from cachectl.entry import Files
from cachectl.formats.base import parse_json_once

_ELF = b"\x7fELF"
_FATBIN = b"\x50\xed\x55\xba"
_MACH_O = b"\xcf\xfa\xed\xfe"
_CUDA_MACHINE = b"\xbe\x00"
_PROGRAM_BITS = 1
_ARCH = re.compile(rb"-arch (sm_\d+[af]?)")
_PTX_ARCH = re.compile(rb"\.target (sm_\d+[af]?)")
_AMD_ARCH = re.compile(rb"amdhsa--(gfx[0-9a-f]+)")
_COMPILER = re.compile(rb"Cuda compilation tools, release [\d.]+, V([\d.]+)")
_ZEROS = re.compile(rb"\0+")

BINARY_SUFFIXES = (".so", ".cubin", ".fatbin", ".hsaco")
_TEXT_SUFFIXES = (".cu", ".py", ".ptx", ".ttir", ".ttgir", ".llir", ".source", ".amdgcn")


class MachineCode(NamedTuple):
    symbol: str
    digest: str


def architecture(binary: bytes) -> str | None:
    # `find` is quicker than a pattern, and a first scan does this for every binary.
    match = (
        _ARCH.match(binary, max(0, binary.find(b"-arch sm_")))
        or _PTX_ARCH.search(binary)
        or _AMD_ARCH.search(binary)
    )
    return match[1].decode() if match else None


def cuda_compiler(binary: bytes) -> str | None:
    match = _COMPILER.search(binary)
    return match[1].decode() if match else None


def machine_code(binary: bytes) -> MachineCode | None:
    """The kernels of a cubin, or of the first one that a library or fatbin holds.

    nvcc's output differs from run to run in its debug sections, but not in these.
    """
    start = binary.find(_ELF)
    while start >= 0 and binary[start + 18 : start + 20] != _CUDA_MACHINE:
        start = binary.find(_ELF, start + 4)
    if start < 0:
        return None
    try:
        kernels = sorted(section for section in _sections(binary, start) if section[0].startswith(b".text."))
    except ValueError:
        return None
    digest = hashlib.sha256()
    for name, begin, end in kernels:
        digest.update(name + binary[begin:end])
    return (
        MachineCode(kernels[0][0][6:].decode(errors="replace"), digest.hexdigest()[:16]) if kernels else None
    )


def _sections(binary: bytes, start: int = 0) -> list[tuple[bytes, int, int]]:
    """Name, start and end of each code or data section of the 64-bit ELF image at `start`."""
    if len(binary) < start + 64:
        raise ValueError("is cut short")
    programs, table, program_count, count, names_index = struct.unpack_from("<32xQQ8xH2xHH", binary, start)
    table += start
    if max(table + 64 * count, start + programs + 56 * program_count) > len(binary):
        raise ValueError("is cut short")
    if count == 0:
        return []
    headers = list(struct.iter_unpack("<II16xQQ24x", binary[table : table + 64 * count]))
    if names_index >= count or not headers[names_index][3]:
        raise ValueError("has no valid section table")
    _, _, names_offset, names_size = headers[names_index]
    names = binary[start + names_offset : start + names_offset + names_size]
    if not names.strip(b"\0"):
        raise ValueError("has no valid section table")
    sections = [
        (names[name : names.find(b"\0", name)], start + offset, start + offset + size)
        for name, kind, offset, size in headers
        if kind == _PROGRAM_BITS
    ]
    if any(end > len(binary) for _, _, end in sections):
        raise ValueError("is cut short")
    return sections


def check_structure(files: Files) -> str | None:
    """Name the first file that is not what its suffix says."""
    for name, file in files.items():
        try:
            _check_file(name, file.data)
        except ValueError as error:
            return f"{name} {error}"
    return None


def _check_file(name: str, data: bytes) -> None:
    if name.endswith(BINARY_SUFFIXES):
        _check_binary(data)
    elif name.endswith(_TEXT_SUFFIXES) and b"\0" in data:
        raise ValueError("holds zero bytes")
    elif name.endswith(".json"):
        try:
            parse_json_once(data)
        except ValueError:
            raise ValueError("is not valid JSON") from None
    elif name.endswith(".pkl"):
        import pickletools

        try:
            for _ in pickletools.genops(data):  # decodes opcodes and runs none of them
                pass
        except (ValueError, MemoryError, OverflowError):
            raise ValueError("is not a whole pickle") from None


def _check_binary(data: bytes) -> None:
    if data.startswith(_ELF + b"\x02\x01"):
        for name, begin, end in _sections(data):
            if name.startswith(b".text") and _ZEROS.fullmatch(data, begin, end):
                raise ValueError("has zeros in place of its code")
    elif data.startswith(_FATBIN):
        if len(data) < 16 or sum(struct.unpack_from("<6xHQ", data)) > len(data):
            raise ValueError("is cut short")
    elif not data.startswith(_MACH_O):
        raise ValueError("is not a binary" if data else "is empty")
