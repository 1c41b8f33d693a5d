"""The index: each cache's last scan, kept under XDG_CACHE_HOME to speed up listing. It is safe to delete."""

from __future__ import annotations

import marshal
import os
import sys
import zlib
from contextlib import suppress
from itertools import repeat
from operator import is_
from typing import Any

from cachectl import __version__
from cachectl.cache import Cache, index_directory
from cachectl.entry import Entry, text_digest
from cachectl.filesystem import TEMPORARY_PREFIX, unique_name, write_file
from cachectl.formats.common.memo import Known, Memo

# Smaller caches get no index: a scan is about as quick, and temporary caches then leave no index files
# behind.
MINIMUM_ENTRIES = 200
_REWRITE_SHARE = 0.02
_REPEATED = ("kind", "name", "signature", "producer", "arch", "gpu", "state", "unknown")
_REVISION = 2  # increase this whenever the formats describe the same files differently
_LAYOUT = f"{__version__} {_REVISION} {sys.version_info[:2]} columns {Entry._fields}".encode()


def _path(cache: Cache) -> str:
    name = text_digest(f"{cache.family}\0{cache.path}\0{cache.file}")[:32]
    return os.path.join(index_directory(), f"{name}.index")


def _checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(_LAYOUT)).to_bytes(4, "big")


def load(cache: Cache) -> Known:
    with suppress(OSError, ValueError, EOFError), open(_path(cache), "rb", buffering=0) as file:
        stated, payload = file.read(4), file.read()
        # `marshal` is fast but unsafe on bad input, so load only intact files that this user owns.
        if os.fstat(file.fileno()).st_uid == os.geteuid() and stated == _checksum(payload):
            return {path: (seen, _entries(columns)) for path, seen, columns in marshal.loads(payload)}
    return {}


def save(cache: Cache, memo: Memo, entries: int) -> None:
    outdated = memo.learned + max(0, _count(memo.previous()) - _count(memo.current))
    if outdated <= entries * _REWRITE_SHARE:
        return
    if entries < MINIMUM_ENTRIES:
        if memo.previous():  # delete the old index, or an emptied cache would keep loading it
            with suppress(OSError):
                os.unlink(_path(cache))
        return
    temporary = os.path.join(index_directory(), TEMPORARY_PREFIX + unique_name())
    try:
        payload = marshal.dumps([(path, seen, _columns(held)) for path, (seen, held) in memo.current.items()])
        os.makedirs(index_directory(), mode=0o700, exist_ok=True)
        write_file(temporary, _checksum(payload) + payload)
        os.replace(temporary, _path(cache))
    except (OSError, ValueError):
        with suppress(OSError):
            os.unlink(temporary)


def _count(known: Known) -> int:
    return sum(len(entries) for _, entries in known.values())


def _columns(entries: list[Entry]) -> list[Any]:
    """One column per field: a list of values, or a 1-tuple if all entries have the same value."""
    shared: dict[Any, Any] = {}  # equal values become one object, which `marshal` then stores and loads once
    columns: list[Any] = []
    for field, column in zip(Entry._fields, zip(*entries, strict=True), strict=False):
        if columns and all(map(is_, column, repeat(column[0]))):
            columns.append(column[:1])
        else:
            columns.append(list(map(shared.setdefault, column, column) if field in _REPEATED else column))
    return columns


def _entries(columns: list[Any]) -> list[Entry]:
    values = (column if isinstance(column, list) else repeat(column[0]) for column in columns)
    return list(map(tuple.__new__, repeat(Entry), zip(*values, strict=False)))
