"""Mode `record`: each winner goes into `<op>.json` as soon as it is known, so a crash loses none."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import Any

from cachectl.cache import Cache
from cachectl.entry import Entry
from cachectl.formats.recorded.format import Recorded, RecordedFile
from cachectl.hooks import shelf
from cachectl.hooks.session import session
from cachectl.hooks.tuner import RecordName, Winner
from cachectl.hooks.work import Place, Work
from cachectl.locations import Locations
from cachectl.runs.settings import current_op
from cachectl.store.upkeep import WRITE_LOCK

_open_file = lru_cache(maxsize=4)(RecordedFile)


def op_file(cache: Cache) -> str:
    return os.path.join(cache.path, f"{(current_op() or 'default').replace('/', '_')}.json")


def record(work: Work, name: RecordName, winner: Winner, fields: dict[str, Any]) -> None:
    """`fields` are what the file holds of the winner."""
    with session.bookkeeping():
        cache = Locations.resolve().cache("recorded")
        file = _open_file(op_file(cache))
        with shelf.waiting_for(cache.shared(), WRITE_LOCK, os.path.basename(file.path)):
            file.refresh()
            kernel_id = _free_id(cache, file, name, work)
            entry, files = Recorded().make_entry(file.path, [kernel_id, name.key, fields])
            present = _present(cache, file, kernel_id, name.key)
            if present is None:
                file.add(kernel_id, name.key, fields)  # destroys nothing, so it stays out of the history
            elif _displaces(entry, present, work):
                shelf.replace("record", work, [(Place(cache, entry.key), files)])
            elif present.config == entry.config:
                entry = present
            else:
                return
            gpu = work.gpu()
            seen = {"recorded_in": session.run, "gpu": gpu and gpu.name, "latency_ms": winner.latency_ms}
            shelf.note(cache, entry, seen | work.place_facts() | {"candidates": name.candidates})
        session.log("recorded", **work.fields() | {"id": entry.id})


def _present(cache: Cache, file: RecordedFile, kernel_id: str, key: str) -> Entry | None:
    entry = file.entry(kernel_id, key)
    return entry and shelf.with_facts(cache, entry)


def _free_id(cache: Cache, file: RecordedFile, name: RecordName, work: Work) -> str:
    """The plainest id that no other tuning has taken.

    A kernel at the top of its module starts with the id that the older scripts gave it.
    """
    ids = [name.with_candidates, name.kernel, *([] if "<locals>" in name.kernel else [name.short])]
    kernel_id = next((each for each in ids if file.entry(each, name.key)), ids[-1])
    present = _present(cache, file, kernel_id, name.key)
    if present and present.source and kernel_id != name.kernel and not present.kernel.may_be(work.kernel):
        return name.kernel
    is_of_this_run = present and present.fact("recorded_in") == session.run
    if present and is_of_this_run and present.fact("candidates") not in (None, name.candidates):
        return name.with_candidates
    return kernel_id


def _displaces(new: Entry, present: Entry, work: Work) -> bool:
    """A new run records anew. Within one run, the choice must not depend on who comes first."""
    if present.fact("recorded_in") != session.run:
        return new.config != present.config or new.latency_ms not in (None, present.latency_ms)
    if new.config == present.config:
        return False
    ours, theirs = (json.dumps(entry.config, sort_keys=True) for entry in (new, present))
    message = f"processes disagree on {work.label}: recording {min(ours, theirs)}, not {max(ours, theirs)}"
    session.warn(message, message)
    return ours < theirs
