"""Notes of use: what one run used, and what it saved and spent. They tell `prune` and `stats` about the team."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cachectl.entry import LATEST_TIME, measured
from cachectl.errors import Unavailable
from cachectl.json_text import parse_json
from cachectl.remote.catalog import PARALLEL_REQUESTS
from cachectl.remote.files import USES, author, is_own_name, new_name
from cachectl.remote.storage import Storage
from cachectl.store.conflicts import Slot

KEPT_SECONDS = 30 * 86400  # after that, only the entries' times of last use remain
_SUFFIX = ".json"


class UseNote(NamedTuple):
    path: str
    size: int
    run: str
    time: float
    used: list[Slot]
    kernels: list[Any]  # as in the run's `stats`, but not yet checked


def write_note(storage: Storage, run: str, used: Iterable[Slot], kernels: list[Any]) -> None:
    note = {"run": run, "by": author(), "time": time.time(), "used": list(used), "kernels": kernels}
    storage.write(f"{USES}/{new_name(suffix=_SUFFIX)}", json.dumps(note).encode())


def read_notes(storage: Storage) -> list[UseNote]:
    def read(path: str) -> UseNote | None:
        try:
            return _parsed(path, storage.read(path).to_pybytes())
        except Unavailable:
            if path in storage.files(USES):
                raise
            return None  # it has just expired

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        paths = [path for path in storage.files(USES) if is_own_name(path, _SUFFIX)]
        return list(filter(None, pool.map(read, paths)))


def _parsed(path: str, data: bytes) -> UseNote:
    """A damaged note says nothing, and counts as expired."""
    try:
        note = parse_json(data)
        at = measured(note["time"]) or 0
        used = [(str(id), gpu and str(gpu)) for id, gpu in note["used"]]
        return UseNote(
            path, len(data), str(note["run"]), at if 0 < at < LATEST_TIME else 0, used, list(note["kernels"])
        )
    except (ValueError, LookupError, TypeError):
        return UseNote(path, len(data), "", 0, [], [])


def last_uses(notes: Iterable[UseNote]) -> dict[Slot, float]:
    return {slot: note.time for note in sorted(notes, key=lambda note: note.time) for slot in note.used}
