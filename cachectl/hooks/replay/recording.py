"""Mode `record`: each winner goes into `<op>.json` as soon as it is known, so a crash loses none."""

from __future__ import annotations

import json
import os
from typing import Any

from cachectl.errors import CachectlError
from cachectl.formats.recorded.format import FORMAT as RECORDED
from cachectl.formats.recorded.format import RecordedFile
from cachectl.hooks.replay.held import without_timings
from cachectl.hooks.serve import changes, hook_store
from cachectl.hooks.serve.locking import holding_lock
from cachectl.hooks.serve.request import Place, Request
from cachectl.hooks.serve.tuning import RecordName, Winner
from cachectl.hooks.session import session
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, Files
from cachectl.runs.settings import current_op
from cachectl.states.state import InMemory
from cachectl.store.facts.upkeep import WRITE_LOCK
from cachectl.store.locations import Locations
from cachectl.store.plan import Plan


def op_file(cache: Cache) -> str:
    return os.path.join(cache.path, f"{(current_op() or 'default').replace('/', '_')}.json")


def record_winner(
    request: Request,
    name: RecordName,
    winner: Winner,
    fields: dict[str, Any],
    facts: dict[str, Any] | None = None,
) -> None:
    """`fields` are the winner as the file will hold it. `facts` are kept beside the file."""
    with session.warn_on_failure():
        cache = Locations.resolve().cache("recorded")
        path = op_file(cache)
        with holding_lock(cache.shared(), WRITE_LOCK, os.path.basename(path)):
            file = RECORDED.open_for_recording(path)
            kernel_id = _free_id(cache, file, name, request)
            earlier = (file.entry(_free_id(cache, file, each, request), each.key) for each in name.earlier)
            if unscreened := list(filter(None, earlier)):
                changes.apply(
                    Plan("record", request.label, remove=unscreened, keeps_copy=False, is_logged=False), cache
                )
                file.refresh()
            entry, files = RECORDED.make_entry(file.path, [kernel_id, name.key, fields])
            present = _present(cache, file, kernel_id, name.key)
            if present is None:
                _add(cache, request, entry, files)
            elif _displaces(entry, present, request):
                changes.replace("record", request, [(Place(cache, entry.key), files)])
            elif present.config == entry.config:
                entry = present
            else:
                return
            gpu = request.gpu()
            seen = {"recorded_in": session.run, "gpu": gpu and gpu.name, "latency_ms": winner.latency_ms}
            seen |= {"candidates": name.candidates, "validating": _is_validating() or None}
            hook_store.record_facts(cache, entry, seen | request.definition_facts() | (facts or {}))
        session.log("recorded", **request.fields() | {"id": entry.id})


def recorded_config(request: Request, name: RecordName) -> dict[str, Any] | None:
    """The winner that `record_winner` would replace."""
    with session.warn_on_failure():
        cache = Locations.resolve().cache("recorded")
        with holding_lock(cache.shared(), WRITE_LOCK, os.path.basename(op_file(cache))):
            file = RECORDED.open_for_recording(op_file(cache))
            present = file.entry(_free_id(cache, file, name, request), name.key)
            return present.config if present else None
    return None


def _is_validating() -> bool:
    return "validate" in session.settings.modes


def _add(cache: Cache, request: Request, entry: Entry, files: Files) -> None:
    """A new record destroys nothing, so it stays out of the history."""
    source = InMemory([(entry, files)])
    plan = Plan("record", request.label, source, source.entries(), keeps_copy=False, is_logged=False)
    for _, cause in changes.apply(plan, cache).skipped:
        raise CachectlError(f"could not record {request.label}: {cause}")


def _present(cache: Cache, file: RecordedFile, kernel_id: str, key: str) -> Entry | None:
    entry = file.entry(kernel_id, key)
    return entry and hook_store.with_facts(cache, entry)


def _free_id(cache: Cache, file: RecordedFile, name: RecordName, request: Request) -> str:
    """The plainest id that no other tuning has taken.

    A kernel at the top of its module starts with the id that the older scripts gave it.
    """
    ids = [name.with_candidates, name.kernel, *([] if "<locals>" in name.kernel else [name.short])]
    kernel_id = next((each for each in ids if file.entry(each, name.key)), ids[-1])
    present = _present(cache, file, kernel_id, name.key)
    if present and present.source and kernel_id != name.kernel and not present.kernel.may_be(request.kernel):
        return name.kernel
    is_of_this_run = present and present.fact("recorded_in") == session.run
    if present and is_of_this_run and present.fact("candidates") not in (None, name.candidates):
        return name.with_candidates
    return kernel_id


def _displaces(new: Entry, present: Entry, request: Request) -> bool:
    """A later run replaces a record, and so does a warm-up's second phase.

    Otherwise the choice must not depend on which process is first.
    """
    if present.fact("recorded_in") != session.run or (_is_validating() and not present.fact("validating")):
        return new.config != present.config or new.latency_ms not in (None, present.latency_ms)
    if new.config == present.config:
        return False
    ours, recorded = (json.dumps(entry.config, sort_keys=True) for entry in (new, present))
    kept, dropped = sorted(
        json.dumps(without_timings(e.config or {}), sort_keys=True) for e in (new, present)
    )
    if kept != dropped:
        message = f"processes disagree on {request.label}: recording {kept}, not {dropped}"
        session.warn(message, message)
    return ours < recorded
