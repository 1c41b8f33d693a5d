"""What a shared library asks of the machine, read from its bytes: it is never loaded."""

from __future__ import annotations

import re
import struct
from typing import Any, NamedTuple

from cachectl.entry import Files

# By `e_machine`, spelled as `uname -m` does. GPU binaries are ELF files too, and are not listed.
CPUS = {3: "i686", 21: "ppc64le", 62: "x86_64", 183: "aarch64", 243: "riscv64", 258: "loongarch64"}

_LITTLE_ENDIAN_64 = b"\x7fELF\x02\x01"
_DYNAMIC, _VERSIONS_NEEDED = 6, 0x6FFFFFFE
_NEEDED, _RPATH, _RUNPATH = 1, 15, 29
_LONGEST_LIST = 256  # the file is untrusted


class Needs(NamedTuple):
    cpu: str
    libraries: dict[str, list[str]]  # each with its symbol versions, such as GLIBC_2.34
    directories: list[str]  # where the file itself says to look for them
    python: str | None  # the ABI tag in its name, such as cpython-312


def needs_of(files: Files) -> list[Needs]:
    """One for each of an entry's libraries."""
    found = (_needs(name, file.data) for name, file in sorted(files.items()) if name.endswith(".so"))
    return [needs for needs in found if needs]


def needs_from_json(value: Any) -> list[Needs]:
    """Anything malformed is unknown."""
    try:
        return [
            Needs(
                str(cpu),
                {name: _texts(v) for name, v in libraries.items()},
                _texts(places),
                python and str(python),
            )
            for cpu, libraries, places, python in value
        ]
    except (TypeError, ValueError, AttributeError):
        return []


def _texts(values: Any) -> list[str]:
    return list(map(str, values))


def _needs(name: str, data: bytes) -> Needs | None:
    cpu = CPUS.get(int.from_bytes(data[18:20], "little")) if data.startswith(b"\x7fELF") else None
    if cpu is None:
        return None
    tag = re.search(r"\.(cpython-\w+)-", name)
    found = Needs(cpu, {}, [], tag[1] if tag else None)
    if data.startswith(_LITTLE_ENDIAN_64):
        try:
            _read_sections(data, found)
        except (struct.error, ValueError, IndexError, OverflowError):
            return found._replace(libraries={})
    return found


def _read_sections(data: bytes, found: Needs) -> None:
    table, step, count = struct.unpack_from("<Q10xHH", data, 40)
    sections = [struct.unpack_from("<4xI16xQQII", data, table + i * step) for i in range(count)]
    by_type = {kind: rest for kind, *rest in sections}
    if _DYNAMIC not in by_type:
        return
    start, size, link, _ = by_type[_DYNAMIC]
    strings = sections[link][1]

    def text(offset: int) -> str:
        begin = strings + offset
        return data[begin : data.index(b"\0", begin, begin + 4096)].decode()

    for tag, value in struct.iter_unpack("<qQ", data[start : start + min(size, 16 * _LONGEST_LIST)]):
        if tag == _NEEDED:
            found.libraries[text(value)] = []
        elif tag in (_RPATH, _RUNPATH):
            found.directories.extend(text(value).split(":"))

    position, _, _, libraries = by_type.get(_VERSIONS_NEEDED, (0, 0, 0, 0))
    for _ in range(min(libraries, _LONGEST_LIST)):
        versions, library, first, to_next_library = struct.unpack_from("<2xHIII", data, position)
        at = position + first
        for _ in range(min(versions, _LONGEST_LIST)):
            version, to_next_version = struct.unpack_from("<8xII", data, at)
            found.libraries.setdefault(text(library), []).append(text(version))
            at += to_next_version
        position += to_next_library
