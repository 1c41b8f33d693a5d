"""An append-only file of JSON Lines that many processes share, so that facts cost one inode.

The first line is a header. Each other line is `[key, values]`, which updates that key, or `[key, null]`,
which drops it. A line torn by a kill or a full disk is passed over.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from cachectl.filesystem import make_directories, read_file, replace_file, write_all
from cachectl.grouping import grouped
from cachectl.store import locks

VERSION = 1
LOCK = "journals"  # one for all the journals of a directory
_LOCK_SECONDS = 30
_SLACK = 1 << 20
_LINES_AT_ONCE = 5000

# A key starts with its subject, an entry's id.
SUBJECT_LENGTH = 32
_SUBJECT = slice(2, 2 + SUBJECT_LENGTH)

Values = dict[str, Any]


def load(path: str, subjects: Collection[bytes] | None = None) -> dict[str, Values]:
    """Everything, or only what is said of these subjects, which spares parsing the rest."""
    lines = _lines(path)
    return _replay(lines if subjects is None else (line for line in lines if line[_SUBJECT] in subjects))


class Lookup:
    """The file as it is now, for many small questions."""

    def __init__(self, path: str) -> None:
        self._lines = grouped(_lines(path), itemgetter(_SUBJECT))

    def load(self, subjects: Collection[bytes]) -> dict[str, Values]:
        return _replay([line for subject in subjects for line in self._lines.get(subject, ())])


def _lines(path: str) -> Iterator[bytes]:
    try:
        lines = io.BytesIO(read_file(path))
    except OSError:
        return iter(())
    written = filter(None, (line.rstrip(b"\n") for line in lines))
    first = next(written, b"")
    return chain([first], written) if _header(first).get("version", VERSION) == VERSION else iter(())


def _replay(lines: Iterable[bytes]) -> dict[str, Values]:
    table: dict[str, Values] = {}
    lines = iter(lines)
    while some := list(islice(lines, _LINES_AT_ONCE)):
        for update in _parse(b"[" + b",".join(some) + b"]") or map(_parse, some):
            if type(update) is list and len(update) == 2 and type(update[0]) is str:
                key, values = update
                if type(values) is dict:
                    table[key] = table[key] | values if key in table else values
                else:
                    table.pop(key, None)
    return table


def append(path: str, updates: Iterable[tuple[str, Values | None]]) -> None:
    if not (lines := _dump(updates)):
        return
    directory = os.path.dirname(path)
    make_directories(directory)
    with ExitStack() as stack:
        locked = False
        with suppress(locks.LocksUnavailable):
            stack.enter_context(locks.hold(directory, LOCK, timeout=_LOCK_SECONDS))
            locked = True
        if not os.path.exists(path):
            _rewrite(path, {})
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW)
        try:
            header = _header(os.pread(descriptor, 200, 0).partition(b"\n")[0])
            if header.get("version", VERSION) != VERSION:
                return  # a newer release's file is neither read nor changed
            before = os.fstat(descriptor).st_size
            write_all(descriptor, b"\n" + lines)  # the newline ends a torn line
        finally:
            os.close(descriptor)
        if locked and before > 2 * header.get("compacted", 0) + _SLACK:
            with suppress(OSError):
                _rewrite(path, load(path))


def _rewrite(path: str, table: dict[str, Values]) -> None:
    lines = _dump(table.items())
    replace_file(path, json.dumps({"version": VERSION, "compacted": len(lines)}).encode() + b"\n" + lines)


def _dump(updates: Iterable[tuple[str, Values | None]]) -> bytes:
    encode = json.JSONEncoder(separators=(",", ":")).encode
    lines = io.BytesIO()
    lines.writelines(f"{encode(update)}\n".encode() for update in updates)
    return lines.getvalue()


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _header(line: bytes) -> dict[str, int]:
    header = _parse(line)
    return {k: v for k, v in header.items() if isinstance(v, int)} if isinstance(header, dict) else {}
