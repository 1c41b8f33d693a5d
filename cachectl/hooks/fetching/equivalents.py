"""A miss whose program equals a stored one's is no miss: using an entry that lies under another key.

A framework's key also holds comments, line numbers, and sometimes addresses. After an edit the entry is copied to the
new key, where jobs without hooks find it too. A key that changes without an edit will keep changing, so its entry
is used where it lies.
"""

from __future__ import annotations

from cachectl.hooks.explain.related import live_view, related
from cachectl.hooks.serve import changes, hook_store
from cachectl.hooks.serve.request import Place, Request
from cachectl.model.entry import ALIAS, PROGRAM_ID, SEEN_WITHDRAWALS, Entry, Files, entry_id
from cachectl.store.facts import projects
from cachectl.store.versions import last_seen
from cachectl.util.filesystem import can_create

_FACTS_OF_THE_KEY = ("revision", "needs", "replaces", SEEN_WITHDRAWALS, "timing_key")


def alias_to_ask_for(request: Request) -> str | None:
    """None where the entry is meant to be built again."""
    removal = related.last_removal(request.places[0], request.id or "")
    is_unwanted = request.is_entry_unusable or (removal and removal.record.operation == "invalidate")
    return None if is_unwanted else request.alias()


def equivalents_in(place: Place, alias: str | None) -> list[Entry]:
    """The one that was used last comes first."""
    found = live_view(place.cache).find_by_fact(place.cache, ALIAS, alias) if alias else ()
    return sorted((entry for entry in found if entry.key != place.key), key=last_seen, reverse=True)


def is_equivalent(request: Request, entry: Entry, files: Files) -> bool:
    return entry.state == "ok" and request.judge(entry, files)[1] is None and request.is_equivalent(entry)


def use_own_equivalent(request: Request, alias: str | None) -> bool:
    cache = request.places[0].cache
    for entry in equivalents_in(request.places[0], alias):
        if (found := hook_store.read_checked(Place(cache, entry.key))) and is_equivalent(request, *found):
            if _is_edited(request, entry) and cache.writable and can_create(cache.path):
                _copy(request, found[0], found[1] or hook_store.contents(Place(cache, entry.key)))
            else:
                _use_key_of(request, entry)
            return True
    return False


def install_equivalent(request: Request, entry: Entry, files: Files) -> None:
    if _is_edited(request, entry):
        _copy(request, entry, files)
    else:
        own_places = request.places
        request.change_key(entry.key)
        try:
            changes.install(request, [(entry, files)])
        finally:
            request.places = own_places
        _use_key_of(request, entry)


def _is_edited(request: Request, entry: Entry) -> bool:
    line, stored_line = (
        (source or "").rpartition(":")[2] for source in (request.kernel.source, entry.source)
    )
    is_same_call = entry.fact("call") == request.name_facts(request.kind).get("call")
    return not (is_same_call and line == stored_line and request.has_text_of(entry))


def _use_key_of(request: Request, entry: Entry) -> None:
    request.change_key(entry.key)
    request.is_key_fixed = True


def _copy(request: Request, entry: Entry, files: Files) -> None:
    """Facts are tied to contents, which may name the key. So they are recorded once the copy is there."""
    place = request.places[0]
    bare = Entry(
        entry_id(entry.kind, place.key), entry.kind, place.key, entry.path, entry.name, links=entry.links
    )
    changes.install(request, [(bare, request.copy_of(files))])
    if copied := hook_store.find(place):
        kept = projects.without_local_facts(entry).facts or {}
        seen = {name: value for name, value in kept.items() if name not in _FACTS_OF_THE_KEY}
        seen |= {"gpu": entry.gpu, PROGRAM_ID: entry.program_id} | request.source_traits()
        hook_store.record_facts(place.cache, copied, seen | dict(request.facts_from_remote))
