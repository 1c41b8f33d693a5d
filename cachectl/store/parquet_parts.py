"""Joining small Parquet files into one, without unpacking them.

pyarrow compresses a file's row groups one after another, and cannot take one that is compressed already.
So workers each write a file of their own. Pages hold no positions: only the footers need changing.
"""

from __future__ import annotations

from collections.abc import Iterable
from io import BytesIO
from typing import IO, Any

MAGIC = b"PAR1"

# Field numbers in the format's `parquet.thrift`.
_ROWS, _GROUPS = 3, 4  # of the file
_COLUMNS, _GROUP_OFFSETS, _ORDINAL = 1, (5,), 7  # of a row group
_METADATA, _CHUNK_OFFSETS = 3, (2, 4, 6)  # of a column chunk
_PAGE_OFFSETS = (9, 10, 11, 14)  # of its metadata

# Types in Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}

# By field number, a type and a value. The value of a list is its items' type and the items.
Struct = dict[int, list[Any]]


def join(sink: IO[bytes], parts: Iterable[bytes]) -> None:
    """There must be at least one part. All have the same schema, and none has a page index."""
    position, rows = sink.write(MAGIC), 0
    groups: list[Struct] = []
    for part in parts:
        end = len(part) - 8 - int.from_bytes(part[-8:-4], "little")
        footer = _read_struct(BytesIO(part[end:-8]))
        for group in footer[_GROUPS][1][1]:
            _move(group, position - len(MAGIC))
            groups.append(group)
        rows += footer[_ROWS][1]
        position += sink.write(memoryview(part)[len(MAGIC) : end])
    footer[_ROWS], footer[_GROUPS] = [_I64, rows], [_LIST, (_STRUCT, groups)]
    encoded = _encode(_STRUCT, footer)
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


def _read_struct(source: BytesIO) -> Struct:
    struct: Struct = {}
    number = 0
    while header := source.read(1)[0]:
        step, kind = divmod(header, 16)
        number = number + step if step else _read(_I16, source)
        struct[number] = [kind, None if kind in (_TRUE, _FALSE) else _read(kind, source)]
    return struct


def _read(kind: int, source: BytesIO) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _read_varint(source)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == _STRUCT:
        return _read_struct(source)
    if kind in (_LIST, _SET):
        size, item = divmod(source.read(1)[0], 16)
        return item, [_read(item, source) for _ in range(size if size < 15 else _read_varint(source))]
    return source.read(_read_varint(source) if kind == _BINARY else _FIXED_SIZES[kind])


def _read_varint(source: BytesIO) -> int:
    byte = source.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_read_varint(source) << 7)


def _encode(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, _I64):
        return _varint((value << 1) ^ (value >> 63))
    if kind == _STRUCT:
        encoded, last = bytearray(), 0
        for number, (own, field) in value.items():
            step, last = number - last, number
            encoded += bytes([step * 16 + own]) if 0 < step < 16 else bytes([own]) + _encode(_I16, number)
            encoded += b"" if field is None else _encode(own, field)
        return bytes(encoded) + b"\0"
    if kind in (_LIST, _SET):
        item, items = value
        header = bytes([min(len(items), 15) * 16 + item]) + (_varint(len(items)) if len(items) >= 15 else b"")
        return header + b"".join(_encode(item, each) for each in items)
    return bytes((_varint(len(value)) if kind == _BINARY else b"") + value)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)
