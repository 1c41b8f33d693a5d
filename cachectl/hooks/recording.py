"""Mode `record`: each winner goes into `<op>.json` as soon as it is known, so a crash loses none."""

from __future__ import annotations

import json
import os

from cachectl.entry import Entry
from cachectl.formats.recorded import Recorded
from cachectl.hooks import shelf
from cachectl.hooks.session import session
from cachectl.hooks.settings import current_op
from cachectl.hooks.tuner import Winner
from cachectl.hooks.work import Place, Work
from cachectl.locations import Cache, Locations


def op_file(cache: Cache) -> str:
    return os.path.join(cache.path, f"{(current_op() or 'default').replace('/', '_')}.json")


def record(work: Work, kernel_id: str, key: str, winner: Winner) -> None:
    with session.bookkeeping():
        cache, adapter = Locations.resolve().cache("recorded"), Recorded()
        entry, files = adapter.make_entry(op_file(cache), [kernel_id, key, winner.record])
        place = Place(cache, entry.key)
        with shelf.waiting_for(cache.shared(), "record", os.path.basename(entry.path)):
            present = shelf.find(place, fresh_facts=True)
            if present is None:
                shelf.add(cache, entry, files)
            elif present.config == entry.config:
                entry = present
            elif _displaces(entry, present, work):
                shelf.replace("record", work, [(place, files)])
            else:
                return
            gpu = work.gpu()
            shelf.note(cache, entry, {"recorded_in": session.run, "gpu": gpu and gpu.name})
        session.log("recorded", **work.fields() | {"id": entry.id})


def _displaces(new: Entry, present: Entry, work: Work) -> bool:
    """A new run records anew. Within one run, the choice must not depend on who comes first."""
    if present.fact("recorded_in") != session.run:
        return True
    ours, theirs = (json.dumps(entry.config, sort_keys=True) for entry in (new, present))
    message = f"processes disagree on {work.label}: recording {min(ours, theirs)}, not {max(ours, theirs)}"
    session.warn(message, message)
    return ours < theirs
