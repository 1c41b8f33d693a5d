"""After a miss: look under other keys, in the root and then in the remote, and install what is proved."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from cachectl.errors import BadInput
from cachectl.hooks.explain.related import live_view, related
from cachectl.hooks.fetching import equivalents
from cachectl.hooks.serve import changes, hook_store
from cachectl.hooks.serve.directory_marks import COLD, is_marked
from cachectl.hooks.serve.moved import locations_at_start
from cachectl.hooks.serve.request import Place, Request
from cachectl.hooks.session import session
from cachectl.machine.arch import plain_arch
from cachectl.machine.target import Target
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, entry_id
from cachectl.model.program_keys import key_for_program, native_key, program_in
from cachectl.states.state import Batch
from cachectl.store.facts import proofs
from cachectl.store.questions import Answer, Question
from cachectl.util.filesystem import can_create

TimingPlaces = Sequence[tuple[str, Place]]  # each with its kind


def fetch(request: Request, timings: Callable[[], TimingPlaces] = list) -> bool:
    """Whether the cache now has an entry to look up again. The caller holds the key's lock."""
    if request.id and not request.places[0].cache.unreachable:
        with session.warn_on_failure():
            alias = equivalents.alias_to_ask_for(request)
            return equivalents.use_own_equivalent(request, alias) or _fetch(request, timings(), alias)
    return False


def _fetch(request: Request, timings: TimingPlaces, alias: str | None) -> bool:
    (cache, key), url, started = request.places[0], session.project.remote, time.monotonic()
    root, program_id = _cache_in_root(cache), program_in(key)
    if not ((root or url) and cache.writable and can_create(cache.path)) or is_marked(cache.path, COLD):
        return False
    keys = list(dict.fromkeys(map(native_key, [key, *request.other_keys])))
    # The lock's last holder may have fetched it under another key.
    others = (key_for_program(each, program_id) for each in keys[1:])
    if other := next((each for each in others if hook_store.find(Place(cache, each))), None):
        request.change_key(other)
        return True

    timing_ids = [entry_id(kind, place.key) for kind, place in timings]
    question = Question(
        [entry_id(request.kind, each) for each in keys], timing_ids, _target(request), program_id, alias
    )
    tiers = {"root": partial(_from_root, request, root, keys, timings)} if root else {}
    tiers |= {"remote": partial(_from_remote, request, url)} if url else {}
    for tier, ask in tiers.items():
        if contents := _proved(request, ask, question, [cache, root or cache]):
            if not _install(request, contents, question):
                request.change_key(key)
                return False
            seconds, size = round(time.monotonic() - started, 4), sum(entry.size for entry, _ in contents)
            session.log("fetched", **request.fields(), tier=tier, size=size, seconds=seconds)
            return True
    return False


def _proved(
    request: Request, ask: Callable[[Question], Answer], question: Question, caches: list[Cache]
) -> Batch:
    """The first version on offer that is the current source's. No other is installed."""
    while (answer := ask(question)).contents:
        offered = answer.contents[0][0]
        question = question.without(offered)
        if _was_invalidated(offered, answer, caches):
            continue
        if offered.native_id not in question.ids:
            if equivalents.is_equivalent(request, *answer.contents[0]):
                return answer.contents
            continue
        judged, cause = request.judge(*answer.contents[0])
        if cause is None:
            return [(judged, answer.contents[0][1]), *answer.contents[1:]]
        request.other_program = request.other_program or cause._replace(nearest=None)
        question = question._replace(program_id=request.program_id())
        request.overrules_remote |= offered.program_id == question.program_id
    return []


def _was_invalidated(offered: Entry, answer: Answer, caches: list[Cache]) -> bool:
    """After a local `invalidate`, only a version that is known to have replaced the removed one may come in."""
    keys = {key_for_program(offered.key, program_id) for program_id in (None, offered.program_id)}
    places = (Place(cache, key) for cache in caches for key in keys)
    removals = (related.last_removal(place, entry_id(offered.kind, place.key)) for place in places)
    removed = {each.digest for each in removals if each and each.record.operation == "invalidate"}
    return offered.digest in removed or not removed <= answer.replaced_digests


def _cache_in_root(used: Cache) -> Cache | None:
    """The cache that `seed` fills, also if no root is set. None unless the program has chosen another."""
    first = locations_at_start().cache(used.family)
    return first if first.path != used.path else None


def _target(request: Request) -> Target:
    """A program may compile for a named target, which need not be this machine's GPU."""
    gpu = request.gpu()
    arch = request.compiler_traits().get("target") or (gpu and gpu.arch)
    return Target((plain_arch(arch),) if arch else (), (gpu.name,) if gpu else (), gpu and gpu.sm_count)


def _from_root(
    request: Request, root: Cache, keys: Sequence[str], timings: TimingPlaces, question: Question
) -> Answer:
    def read(key: str) -> Batch:
        found: list[Entry] = list(filter(None, [hook_store.find(Place(root, key))]))
        return [pair for pair in live_view(root).read(found) if question.accepts(pair[0])]

    has_several = request.needs_hooks or any(proofs.is_key_shared(root, id) for id in question.ids)
    own_keys = [key_for_program(key, request.program_id()) for key in keys] if has_several else []
    aliased = [entry.key for entry in equivalents.equivalents_in(Place(root, keys[0]), question.alias)]
    main = next(filter(None, map(read, [*own_keys, *keys, *aliased])), [])
    others = (pair for _, place in timings if place.key not in keys for pair in read(place.key))
    return Answer(main and [*main, *others])


def _from_remote(request: Request, url: str, question: Question) -> Answer:
    from cachectl.hooks.fetching.remote_tier import remote_tier

    answer = remote_tier.ask(url, question)
    request.remote_objection, request.facts_from_remote = answer.objection, answer.facts_for_build
    return answer


def _install(request: Request, contents: Batch, question: Question) -> bool:
    try:
        if contents[0][0].native_id not in question.ids:
            equivalents.install_equivalent(request, *contents[0])
            return True
        request.change_key(key_for_program(contents[0][0].key, program_in(request.places[0].key)))
        return changes.install(request, contents)
    except BadInput as error:
        session.warn("remote", f"the job builds what it cannot fetch: {error}")
        return False
