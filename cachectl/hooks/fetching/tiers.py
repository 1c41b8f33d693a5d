"""After a miss in the framework's own directory: look in the root, then in the remote, and install what is there."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from cachectl.cache import Cache
from cachectl.entry import Entry, entry_id
from cachectl.errors import BadInput
from cachectl.filesystem import can_create
from cachectl.hooks.request.directory_marks import COLD, is_marked
from cachectl.hooks.request.hook_store import hook_store
from cachectl.hooks.request.moved import locations_at_start
from cachectl.hooks.request.related import live_view
from cachectl.hooks.request.request import Place, Request
from cachectl.hooks.session import session
from cachectl.machine.arch import plain_arch
from cachectl.machine.target import Target
from cachectl.operations.team.messages import Question
from cachectl.state import Batch

TimingPlaces = Sequence[tuple[str, Place]]  # each with its kind


def fetch(request: Request, timings: Callable[[], TimingPlaces] = list) -> bool:
    """Whether the cache now has an entry to look up again. The caller holds the key's lock."""
    if request.id and not request.places[0].cache.unreachable:
        with session.warn_on_failure():
            return _fetch(request, timings())
    return False


def _fetch(request: Request, timings: TimingPlaces) -> bool:
    (cache, key), url, started = request.places[0], session.project.remote, time.monotonic()
    root = _cache_in_root(cache)
    if not ((root or url) and cache.writable and can_create(cache.path)) or is_marked(cache.path, COLD):
        return False
    # The lock's last holder may have fetched it under another key.
    others = (each for each in request.other_keys if each != key and hook_store.find(Place(cache, each)))
    if other := next(others, None):
        request.change_key(other)
        return True

    keys, question = [key, *request.other_keys], _question(request, timings, root)
    tier, contents = "root", _from_root(root, keys, timings, question) if root else []
    if url and not contents:
        tier, contents = "remote", _from_remote(url, request, question)
    if not (contents and _install(request, contents)):
        return False
    request.change_key(contents[0][0].key)
    seconds, size = round(time.monotonic() - started, 4), sum(entry.size for entry, _ in contents)
    session.log("fetched", **request.fields(), tier=tier, size=size, seconds=seconds)
    return True


def _cache_in_root(used: Cache) -> Cache | None:
    """The cache that `seed` fills, also if no root is set. None unless the program has chosen another."""
    first = locations_at_start().cache(used.family)
    return first if first.path != used.path else None


def _question(request: Request, timings: TimingPlaces, root: Cache | None) -> Question:
    cache, key = request.places[0]
    ids = [entry_id(request.kind, each) for each in (key, *request.other_keys)]
    places = [Place(each, key) for each in (cache, root) if each]
    removals = (hook_store.related.last_removal(place, id) for place in places for id in ids)
    invalidations = [each.time_ns / 1e9 for each in removals if each and each.operation == "invalidate"]
    outdated = hook_store.find(request.places[0]) if request.outdated else None
    return Question(
        ids,
        [entry_id(kind, place.key) for kind, place in timings],
        _target(request),
        next((entry.digest for entry in live_view(cache).with_digests([outdated] if outdated else [])), None),
        max(invalidations, default=None),
    )


def _target(request: Request) -> Target:
    """A program may compile for a named target, which need not be this machine's GPU."""
    gpu = request.gpu()
    arch = request.compiler_traits().get("target") or (gpu and gpu.arch)
    return Target((plain_arch(arch),) if arch else (), (gpu.name,) if gpu else (), gpu and gpu.sm_count)


def _from_root(root: Cache, keys: Sequence[str], timings: TimingPlaces, question: Question) -> Batch:
    def read(key: str) -> Batch:
        found: list[Entry] = list(filter(None, [hook_store.find(Place(root, key))]))
        return [pair for pair in live_view(root).read(found) if question.accepts(pair[0])]

    main = next(filter(None, map(read, keys)), [])
    return main and main + [pair for _, place in timings if place.key not in keys for pair in read(place.key)]


def _from_remote(url: str, request: Request, question: Question) -> Batch:
    from cachectl.hooks.fetching.client import remote_client

    answer = remote_client.ask(url, question)
    request.remote_objection = answer.objection
    return answer.contents


def _install(request: Request, contents: Batch) -> bool:
    try:
        return hook_store.install(request, contents)
    except BadInput as error:
        session.warn("remote", f"the job builds what it cannot fetch: {error}")
        return False
