"""Thrift's compact protocol, as far as a Parquet footer uses it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, I64, _DOUBLE, _BINARY, LIST, _SET, _MAP, STRUCT = range(1, 13)
_FIXED_SIZES = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}

# Maps a field number to [type, value]. The value of a list is (item type, items).
Struct = dict[int, list[Any]]


def decode(data: bytes) -> Struct:
    """Raises ValueError for anything that it cannot read."""
    try:
        return _read_struct(iter(data))
    except (StopIteration, KeyError, RecursionError):
        raise ValueError("not a Thrift structure") from None


def _read_struct(source: Iterator[int]) -> Struct:
    struct: Struct = {}
    number = 0
    while header := next(source):
        kind = header & 15
        number = number + (header >> 4) if header > 15 else _read(_I16, source)
        struct[number] = [kind, None if kind in (_TRUE, _FALSE) else _read(kind, source)]
    return struct


def _read(kind: int, source: Iterator[int]) -> Any:
    if _I16 <= kind <= I64:
        zigzag = _read_varint(source)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == STRUCT:
        return _read_struct(source)
    if kind in (LIST, _SET):
        size, item = divmod(next(source), 16)
        return item, [_read(item, source) for _ in range(size if size < 15 else _read_varint(source))]
    size = _read_varint(source) if kind == _BINARY else _FIXED_SIZES[kind]
    if len(value := bytes(islice(source, size))) < size:
        raise ValueError("cut short")
    return value


def _read_varint(source: Iterator[int]) -> int:
    byte = next(source)
    return byte if byte < 128 else byte - 128 + (_read_varint(source) << 7)


def encode(kind: int, value: Any) -> bytes:
    if kind in (_I16, _I32, I64):
        return _varint((value << 1) ^ (value >> 63))
    if kind == STRUCT:
        encoded, last = bytearray(), 0
        for number, (own, field) in value.items():
            step, last = number - last, number
            encoded += bytes([step * 16 + own]) if 0 < step < 16 else bytes([own]) + encode(_I16, number)
            encoded += b"" if field is None else encode(own, field)
        return bytes(encoded) + b"\0"
    if kind in (LIST, _SET):
        item, items = value
        header = bytes([min(len(items), 15) * 16 + item]) + (_varint(len(items)) if len(items) >= 15 else b"")
        return header + b"".join(encode(item, each) for each in items)
    return bytes((_varint(len(value)) if kind == _BINARY else b"") + value)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)
