"""Joining small Parquet files into one, without decompressing them.

pyarrow compresses a file's row groups one after another, and cannot append an already compressed one. So each
worker writes a separate file. Pages contain no file offsets, so only the footers need changing.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO

from cachectl.bundle import thrift
from cachectl.bundle.thrift import I64, LIST, STRUCT, Struct

MAGIC = b"PAR1"

# Field numbers in the format's `parquet.thrift`.
_ROWS, _GROUPS = 3, 4  # of the file
_COLUMNS, _GROUP_OFFSETS, _ORDINAL = 1, (5,), 7  # of a row group
_METADATA, _CHUNK_OFFSETS = 3, (2, 4, 6)  # of a column chunk
_PAGE_OFFSETS = (9, 10, 11, 14)  # of its metadata


def join(sink: IO[bytes], parts: Iterable[bytes]) -> None:
    """There must be at least one part. All parts must have the same schema and no page index."""
    position, rows = sink.write(MAGIC), 0
    groups: list[Struct] = []
    for part in parts:
        end = len(part) - 8 - int.from_bytes(part[-8:-4], "little")
        footer = thrift.decode(part[end:-8])
        for group in footer[_GROUPS][1][1]:
            _move(group, position - len(MAGIC))
            groups.append(group)
        rows += footer[_ROWS][1]
        position += sink.write(memoryview(part)[len(MAGIC) : end])
    footer[_ROWS], footer[_GROUPS] = [I64, rows], [LIST, (STRUCT, groups)]
    encoded = thrift.encode(STRUCT, footer)
    sink.write(encoded + len(encoded).to_bytes(4, "little") + MAGIC)


def _move(group: Struct, distance: int) -> None:
    def shift(struct: Struct, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            if number in struct and struct[number][1]:  # 0 stands for none
                struct[number][1] += distance

    group.pop(_ORDINAL, None)  # optional, and needed only for encryption
    shift(group, _GROUP_OFFSETS)
    for chunk in group[_COLUMNS][1][1]:
        shift(chunk, _CHUNK_OFFSETS)
        shift(chunk[_METADATA][1], _PAGE_OFFSETS)
