"""Dynamo's profiles and precompiled packages, with which a warm process skips graphs that a new machine needs.

Such state stays on its machine, since it holds the program's values. So a note beside it lists the entries that
led to it, and a process that starts from the state needs those too.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from cachectl.formats.inductor import FUNCTION
from cachectl.formats.inductor.keys import kind_at, stem_of
from cachectl.hooks.adapters.inductor import holders, programs
from cachectl.hooks.adapters.inductor.requests import new_request, place, record_needed, requested_keys
from cachectl.hooks.patching import Hook
from cachectl.hooks.serve import tracking
from cachectl.hooks.session import session
from cachectl.model.entry import fingerprint
from cachectl.model.program_keys import key_for_program, program_in
from cachectl.util.filesystem import read_file, replace_file

_NOTE = ".cachectl"
_MAY_LACK = "so --used-by may lack graphs that a new machine needs"

_digests: dict[str, str | None] = {}  # by path, of the state that this process has written or started from
_traced_files = {torch.version.__file__}  # after an edit or an upgrade, a profile leads to other graphs
_profiles: dict[str, bool] = {}  # by path: whether this process has started from it
_without_note: set[str] = set()  # state for which this process does not know what led to it


def load_profile(original: Hook, cache_key: str) -> Any:
    """A profile is only a hint, so one whose graphs are unknown is passed over, and written anew."""
    path = _profile_path(cache_key)
    if path is None or not os.path.exists(path):
        return original(cache_key)
    _profiles[path] = _follow_note(path)
    return original(cache_key) if _profiles[path] else None


def save_profile(original: Hook, cache_key: str) -> None:
    original(cache_key)
    if path := _profile_path(cache_key):
        _profiles.setdefault(path, False)
        _keep_note(path)


def _profile_path(cache_key: str) -> str | None:
    path: str | None = sys.modules["torch._dynamo.pgo"].code_state_path(cache_key)
    return path


def note_trace() -> None:
    _traced_files.update(code.co_filename for code in torch._guards.TracingContext.get_traced_code() or ())


def note_dynamic_build() -> None:
    """Without the profile, the sizes of this graph might have been fixed. The next process finds out."""
    for path in [path for path, was_loaded in _profiles.items() if was_loaded and path not in _without_note]:
        _forget(path, f"a graph was compiled under Dynamo's profile, {_MAY_LACK}; the next run selects them")


def install_package(original: Hook, package: Any, *args: Any, **kwargs: Any) -> Any:
    """A program may forbid any compile once it has a package, so none is passed over."""
    result = original(package, *args, **kwargs)
    with session.warn_on_failure():
        request = new_request(FUNCTION, getattr(package._innermost_fn, "__name__", None), None)
        tracking.record_hit(request, None)
        holders.account_for(request, None)
        path = _package_path(package.source_id)
        if os.path.exists(path) and not _follow_note(path):
            _forget(
                path, f"{request.label} was precompiled from entries that are unknown or gone, {_MAY_LACK}"
            )
    return result


def save_package(original: Hook, cache: Any, entry: Any, path: str) -> None:
    original(cache, entry, path)
    _keep_note(_package_path(path))


def _package_path(name: str) -> str:
    return os.path.join(place("").cache.path, "dynamo", name, "entry")


def _follow_note(path: str) -> bool:
    """Record the entries that led to this state as needed. False if they are unknown, or if some are gone."""
    try:
        note = json.loads(read_file(path + _NOTE))
        keys, files = list(note["keys"]), dict(note["files"])
        is_current = note["state"] == _digest(path) and all(_digest(each) == files[each] for each in files)
        if not (is_current and _stored(keys) == keys):
            return False
    except (OSError, ValueError, KeyError, TypeError):
        return False
    for key in keys:
        record_needed(new_request(str(kind_at(key)), None, place(key)))
    _traced_files.update(files)
    _digests[path] = note["state"]
    return True


def _keep_note(path: str) -> None:
    if path not in _without_note:
        _digests[path] = _digest(path)
        _write_note(path)


def _forget(path: str, warning: str) -> None:
    session.log("warning", message=warning)
    _without_note.add(path)
    _digests.pop(path, None)
    with suppress(OSError):
        os.unlink(path + _NOTE)


def _write_note(path: str) -> None:
    keys = {
        key_for_program(k, program_in(k) or programs.program_in_key(stem_of(k))) for k in set(requested_keys)
    }
    # A package checks its own sources.
    files = {each: _digest(each) for each in set(_traced_files)} if path in _profiles else {}
    note = {"state": _digests[path], "files": files, "keys": _stored(sorted(keys))}
    with suppress(OSError):  # the next process notices that there is none
        replace_file(path + _NOTE, json.dumps(note).encode())


@atexit.register
def _complete_notes() -> None:
    """Backward graphs and winners come after Dynamo has saved its state."""
    with session.warn_on_failure():
        for path, digest in _digests.items():
            if digest and digest == _digest(path):  # else another process has replaced it
                _write_note(path)


def _stored(keys: Iterable[str]) -> list[str]:
    directory = place("").cache.path
    return [key for key in keys if kind_at(key) and os.path.exists(os.path.join(directory, key))]


def _digest(path: str) -> str | None:
    with suppress(OSError):
        return fingerprint(read_file(path))
    return None
