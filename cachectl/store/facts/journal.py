"""An append-only file of JSON Lines that many processes share, so that all facts need only one inode.

The first line is a header. Each other line is `[key, values]`, which updates that key, or `[key, null]`,
which deletes it. A line cut short by a kill or a full disk is skipped.

Compaction writes an index and then one line for each key, both sorted, so that `journal_lookup` can answer
without reading the whole file. The lines appended since the last compaction are called the tail.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from heapq import nlargest
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple

from cachectl.errors import LockTimeout
from cachectl.machine.mounts import mount_of, why_locks_are_local
from cachectl.model.private_facts import without_values
from cachectl.store import locks
from cachectl.util.filesystem import (
    is_at,
    make_directories,
    open_or_create,
    replace_file,
    retrying,
    write_all,
)
from cachectl.util.json_text import lines_of, parse_json

VERSION = 1
LOCK = "journals"  # one for all the journals of a directory
_LOCK_SECONDS = 30
_SLACK = 1 << 20
_LINES_AT_ONCE = 5000
_HEADER_BYTES = 200

# A key starts with its subject: the first digits of an entry's id.
SUBJECT_LENGTH = 32
SUBJECT = slice(2, 2 + SUBJECT_LENGTH)
_subject = itemgetter(SUBJECT)

# The fields by whose values keys can be looked up. An index line is `["VALUE/KEY", null]`, which has no
# effect on a reader that does not know about the index.
INDEXED = ("series", "call", "alias")
KEYS_PER_VALUE = 16

Values = dict[str, Any]


class Layout(NamedTuple):
    """Where the parts of a journal start, in bytes."""

    is_readable: bool  # a newer release's file is neither read nor changed
    index_start: int
    rows: int
    tail: int
    swept: int  # the file's size when the keys of deleted entries were last dropped
    nonce: int = 0  # distinguishes this file from an earlier one with the same path and inode number

    @classmethod
    def read(cls, descriptor: int) -> Layout:
        first = os.pread(descriptor, _HEADER_BYTES, 0).partition(b"\n")[0]
        stated = parse(first)
        if not isinstance(stated, dict):
            return cls(True, 0, 0, 0, 0)
        header = {name: value for name, value in stated.items() if type(value) is int and value >= 0}
        index = len(first) + 1
        # A file without an index was compacted by a release that did not sort, so all of it counts as the
        # tail.
        tail = index + header.get("compacted", 0) if "index" in header else index
        if tail > os.fstat(descriptor).st_size:  # the file was cut, or its header is damaged
            tail = index
        is_readable = header.get("version", VERSION) == VERSION
        rows = min(index + header.get("index", 0), tail)
        return cls(is_readable, index, rows, tail, header.get("swept", 0), header.get("nonce", 0))


def load(path: str, subjects: Collection[bytes] | None = None) -> dict[str, Values]:
    """The values of all keys, or only of the keys of `subjects`, which avoids parsing the other lines.

    A missing file counts as empty. An unreadable file raises OSError.
    """

    def read() -> dict[str, Values]:
        with open(path, "rb") as file:
            layout = Layout.read(file.fileno())
            file.seek(layout.rows)
            lines = filter(None, map(bytes.rstrip, lines_of(file))) if layout.is_readable else ()
            return replay(
                lines if subjects is None else (line for line in lines if line[SUBJECT] in subjects)
            )

    try:
        return retrying(read, path)
    except (FileNotFoundError, NotADirectoryError):
        return {}


def is_of_a_later_release(path: str) -> bool:
    """Whether the file has a version that this release does not read, and so treats as empty."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
        return not Layout.read(file.fileno()).is_readable
    return False


def replay(lines: Iterable[bytes]) -> dict[str, Values]:
    table: dict[str, Values] = {}
    lines = iter(lines)
    while some := list(islice(lines, _LINES_AT_ONCE)):
        for update in parse(b"[" + b",".join(some) + b"]", enclosing=2) or map(parse, some):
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
    _stop_sharing(path)
    with ExitStack() as stack:
        locked = _lock_for_append(directory, stack)
        layout, size_before = _append_lines(path, lines)
        if locked and size_before > 2 * layout.tail + _SLACK and not why_locks_are_local(directory):
            with suppress(OSError):
                compact(path)


def _stop_sharing(path: str) -> None:
    """After `cp -al`, two caches share this file. Compaction replaces it, which separates them."""
    with suppress(FileNotFoundError), ExitStack() as stack:
        if os.lstat(path).st_nlink > 1:
            with suppress(locks.LocksUnavailable):
                stack.enter_context(locks.hold(os.path.dirname(path), LOCK, timeout=_LOCK_SECONDS))
            compact(path)


def _lock_for_append(directory: str, stack: ExitStack) -> bool:
    """Try to take the lock.

    Local appends are atomic, so wait for a busy lock only on a network filesystem.
    """
    try:
        try:
            stack.enter_context(locks.hold(directory, LOCK, timeout=0))
        except LockTimeout:
            if not ((mount := mount_of(directory)) and mount.is_network):
                return False
            stack.enter_context(locks.hold(directory, LOCK, timeout=_LOCK_SECONDS))
    except locks.LocksUnavailable:
        return False
    return True


def _append_lines(path: str, lines: bytes) -> tuple[Layout, int]:
    """Append lines. Returns the file's layout, and its size before the append."""
    while True:
        descriptor = open_or_create(path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW)
        try:
            layout, status = Layout.read(descriptor), os.fstat(descriptor)
            if not layout.is_readable:
                return layout, 0
            header = b"" if status.st_size else _header()
            write_all(descriptor, header + b"\n" + lines)  # the newline ends a torn line
            if is_at(descriptor, path):  # otherwise a compaction replaced the file, so append again
                return layout, status.st_size
        finally:
            os.close(descriptor)


def _header(**sizes: int) -> bytes:
    nonce = int.from_bytes(os.urandom(6), "big")
    return json.dumps({"version": VERSION, **sizes, "nonce": nonce}).encode()


def has_outgrown_its_sweep(path: str) -> bool:
    with open(path, "rb") as file:
        return os.fstat(file.fileno()).st_size > Layout.read(file.fileno()).swept * 5 // 4 + _SLACK // 4


def compact(path: str, survivors: Callable[[], Collection[bytes]] | None = None) -> None:
    """Rewrite the journal with one line per key. The caller must hold the lock.

    `survivors` returns the subjects to keep. If it is given, the keys of all other subjects are dropped.
    """
    with open(path, "rb") as old:
        layout = Layout.read(old.fileno())
        if not layout.is_readable:
            return
        # Read from the start, because a damaged header may state wrong offsets. `replay` ignores the header
        # and the index lines.
        lines = list(lines_of(old))
        unfinished = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""  # it is copied below
        copied = old.tell() - len(unfinished)
        # Call `survivors` after reading, so that every line read describes an entry that is already
        # published.
        kept = survivors() if survivors else None
        lines = sorted(
            (line for line in lines if line.strip() and (kept is None or line[SUBJECT] in kept)), key=_subject
        )
        index, rows = _merge(lines)
        size = len(index) + len(rows)
        swept = size if survivors else min(size, layout.swept)
        header = _header(compacted=size, index=len(index), swept=swept)
        replace_file(path, b"".join([header, b"\n", index, rows]))
        old.seek(copied)
        if appended_meanwhile := old.read():
            _append_lines(path, appended_meanwhile + b"\n")


def _merge(lines: list[bytes]) -> tuple[bytes, bytes]:
    """The index, and one line for each key, from lines that are sorted by subject."""
    rows = io.BytesIO()
    keys_by_value: dict[str, list[tuple[float, str]]] = {}
    for _, own in groupby(lines, _subject):
        for key, values in replay(own).items():
            rows.write(_line(key, without_values(values)))
            used = values["last_used"] if type(values.get("last_used")) in (int, float) else 0
            for name in INDEXED:
                if type(values.get(name)) is str:
                    keys_by_value.setdefault(values[name], []).append((used, key))
    index = (
        _line(f"{value}/{key}", None)
        for value, keys in keys_by_value.items()
        for _, key in nlargest(KEYS_PER_VALUE, keys)
    )
    return b"".join(sorted(index)), rows.getvalue()


encode = json.JSONEncoder(separators=(",", ":")).encode


def _line(key: str, values: Values | None) -> bytes:
    return f"{encode((key, values))}\n".encode()


def _dump(updates: Iterable[tuple[str, Values | None]]) -> bytes:
    lines = io.BytesIO()
    lines.writelines(_line(*update) for update in updates)
    return lines.getvalue()


def parse(line: bytes, enclosing: int = 1) -> Any:
    try:
        return parse_json(line, enclosing=enclosing)
    except ValueError:
        return None
