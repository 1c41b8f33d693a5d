"""The one place that decides which facts leave a machine, and what is dropped from earlier releases' records."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cachectl.model.entry import Entry
from cachectl.model.private_texts import program_name, screened, screened_record_name

PUBLIC = "public"  # the fact with those texts among the arguments that the kernel's own code holds
_VALUES_OF_EARLIER_RELEASES = "constants"
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)

# Names, numbers, digests, and what the compiler was given. A fact that is not listed here stays in its cache.
_TRAVELLING_BY_TOPIC = {
    "which kernel and call it is": "module qualname location twin series call replay public",
    "its source": "source text functions alias program program_id needs_hooks headers options instructions",
    "its specialisation": "variant alignment aligned operators operator_signatures libraries cpp_program",
    "what built it, and for what": "producer build toolchain variables target sm_count instruction_sets vector_bits",
    "a tuning's results": "candidates timings untimed shortlisted latency_ms ref_latency_ms timing_key choices",
    "a tuning's kernels": "winner_kernel winner_program candidate_programs tuner_kind candidate_of needed",
    "how far a timing can be trusted": "contended validated validating provisional checked",
    "when it was built and used": "built_at build_seconds built_for used_in measured_in recorded_in projects",
    "its place in a remote": "revision needs replaces seen_withdrawals",
}
_TRAVELLING = frozenset(" ".join(_TRAVELLING_BY_TOPIC.values()).split())


def shareable(entry: Entry) -> Entry:
    """The entry as a bundle or a remote may hold it."""
    entry = cleaned(entry)
    if not entry.facts or entry.facts.keys() <= _TRAVELLING:
        return entry
    return entry._replace(facts={name: v for name, v in entry.facts.items() if name in _TRAVELLING} or None)


def cleaned(entry: Entry) -> Entry:
    """Without the program's values that an earlier release recorded."""
    if _is_clean(entry.facts or {}, entry.arguments):
        return entry
    facts = without_values((entry.facts or {}) | {"arguments": entry.arguments})
    return entry._replace(arguments=facts.pop("arguments"), facts=facts or None)


def without_values(facts: dict[str, Any]) -> dict[str, Any]:
    """The same for a journal's facts, which include `arguments`."""
    if _is_clean(facts, arguments := facts.get("arguments")):
        return facts
    clean = {name: value for name, value in facts.items() if name != _VALUES_OF_EARLIER_RELEASES}
    if type(arguments) is str:
        clean["arguments"] = screened(arguments, _public_in(facts))
    if name := _record_name_in(facts):
        clean["replay"] = list(screened_record_name(*name, _public_in(facts)))
    return clean


def _is_clean(facts: Mapping[str, Any], arguments: object) -> bool:
    """A listing asks this of every entry. A kernel's calls mostly differ only in digits, which hide nothing."""
    if _VALUES_OF_EARLIER_RELEASES in facts:
        return False
    kernel, key = _record_name_in(facts) or ("", "[]")
    texts = f"{arguments or ''}\0{kernel}\0{key}".encode(errors="backslashreplace").translate(_DIGITS_ALIKE)
    return _is_clean_pattern(texts, _public_in(facts))


@lru_cache(maxsize=4096)
def _is_clean_pattern(texts: bytes, public: tuple[str, ...]) -> bool:
    public = tuple(text for text in public if "0" not in text)  # any digit might match that
    call, kernel, key = texts.decode().split("\0", 2)
    return screened(call, public) == call and screened_record_name(kernel, key, public) == (kernel, key)


def _record_name_in(facts: Mapping[str, Any]) -> tuple[str, str] | None:
    replay = facts.get("replay")
    return (str(replay[0]), str(replay[1])) if type(replay) is list and len(replay) == 2 else None


def cleaned_event(event: dict[str, Any]) -> dict[str, Any]:
    """The same for an event of a run's log. An earlier release's events are those without `PUBLIC`."""
    if "command" in event:
        event["command"] = program_name(event["command"].split())
    if PUBLIC in event:
        return event
    if "arguments" in event:
        event["arguments"] = screened(event["arguments"])
    if event.get("reason") == "source changed" and "detail" in event:
        event["detail"] = re.sub(" was (?!edited).*", " has another value", event["detail"], flags=re.DOTALL)
    choice = event.get("choice")
    if isinstance(choice, dict) and all(isinstance(choice.get(name), str) for name in ("kernel", "key")):
        choice["kernel"], choice["key"] = screened_record_name(choice["kernel"], choice["key"])
    return event


def _public_in(facts: Mapping[str, Any]) -> tuple[str, ...]:
    public = facts.get(PUBLIC)
    return tuple(map(str, public)) if type(public) is list else ()
