"""Facts: what was observed about entries and is not in their files, such as Python name, GPU and last use.

Facts are stored under an entry's id and `mark`, so they never apply to other contents under the same key. The
checksums of entries' files are recorded here too.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from cachectl.errors import CachectlError
from cachectl.formats import FORMATS, KINDS
from cachectl.formats.base.values import as_text
from cachectl.model.cache import Cache
from cachectl.model.entry import LATEST_TIME, Entry, Files, exact_digest, measured
from cachectl.model.private_facts import cleaned, without_values
from cachectl.store.facts import journal
from cachectl.store.facts.journal_lookup import Lookup
from cachectl.util.filesystem import exists
from cachectl.util.json_text import lines_of

FACTS = "facts.jsonl"
CHECKSUMS = "checksums.jsonl"  # a separate file, because listings never need checksums
_TEXTS = ("function", "arguments", "gpu")
_TIMES = ("created", "last_used")
_CHECKSUM_DIGITS = 16
_SLASH_IN_NAME = "\t"  # a slash separates the checksums, and no file name holds a tab
_PLACE = "entry"  # the fact with an entry's kind and key, to find the entry from its facts; never exported

Facts = dict[str, dict[str, Any]]
Checksums = tuple[str, str]  # the journal key, and the checksums of the entry's files


def _subject(entry: Entry) -> str:
    return entry.id[: journal.SUBJECT_LENGTH]


def _journal_key(entry: Entry) -> str:
    return f"{_subject(entry)}/{entry.mark}"


lookup_in = lru_cache(maxsize=32)(Lookup)  # safe to cache: each `Lookup` notices changes to its file


def load_facts(cache: Cache, entries: Sequence[Entry] | None = None) -> Facts:
    """A failed read raises, because a plan, copy or check made without the file would be wrong."""
    with _explaining_read_errors(path := cache.shared(FACTS)):
        try:
            return journal.load(path) if entries is None else _load_for_entries(path, entries)
        except PermissionError:
            if os.access(cache.path, os.W_OK):
                raise
            return {}  # another user's cache can be listed without facts, and we cannot change it anyway


def load_checksums(cache: Cache, entries: Sequence[Entry]) -> Facts:
    with _explaining_read_errors(path := cache.shared(CHECKSUMS)):
        return _load_for_entries(path, [entry for entry in entries if entry.files])


def keys_with(cache: Cache, value: str) -> Iterator[str]:
    """The keys of some entries that have, or had, this value in a fact of `journal.INDEXED`."""
    lookup = lookup_in(cache.shared(FACTS))
    for journal_key in filter(str.isascii, lookup.keys_with(value)):
        known = lookup.about(journal_key[: journal.SUBJECT_LENGTH].encode())
        if place := place_in(known.get(journal_key, {})):
            yield place[1]


def _load_for_entries(path: str, entries: Sequence[Entry]) -> Facts:
    """A lookup of one entry, as hooks make, does not read the whole file."""
    subjects = {_subject(entry).encode() for entry in entries}
    if len(subjects) == 1:
        return lookup_in(path).about(*subjects)
    return journal.load(path, subjects) if subjects else {}


@contextmanager
def _explaining_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "ask its owner to share it" if isinstance(error, PermissionError) else "try again"
        raise CachectlError(
            f"cannot read {path} ({error.strerror}); {advice}, or move it away to go on without it"
        ) from None


def notes_on_later_release(cache: Cache) -> list[str]:
    with suppress(OSError):  # `load_facts` explains a file that cannot be read
        if journal.is_of_a_later_release(path := cache.shared(FACTS)):
            return [f"{path} is from a later release, so names, GPUs and uses are missing; upgrade cachectl"]
    return []


def place_in(values: Mapping[str, Any]) -> tuple[str, str] | None:
    """The kind and key of the entry that these facts describe, if they were recorded."""
    place = values.get(_PLACE)
    is_pair = isinstance(place, list) and len(place) == 2 and all(isinstance(part, str) for part in place)
    return (place[0], place[1]) if place and is_pair and place[1].isprintable() else None


def _with_place(entry: Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, _PLACE: [entry.kind, entry.key]}


def record(cache: Cache, observations: Iterable[tuple[Entry, Mapping[str, Any]]]) -> None:
    """Add facts to entries. `function`, `arguments`, `gpu`, `created` and `last_used` become entry fields."""
    journal.append(
        cache.shared(FACTS), ((_journal_key(entry), _with_place(entry, seen)) for entry, seen in observations)
    )


def adopt(cache: Cache, entries: Iterable[Entry]) -> None:
    """Replace the recorded facts of these entries with the facts that the `Entry` values carry."""

    def updates() -> Iterator[tuple[str, dict[str, Any] | None]]:
        for entry in map(cleaned, entries):
            if known_before:
                yield _journal_key(entry), None
            fields = {
                name: value for name in (*_TEXTS, *_TIMES) if (value := getattr(entry, name)) is not None
            }
            # Even with no facts, the line tells a strict check that no job has built the entry here.
            yield _journal_key(entry), _with_place(entry, (entry.facts or {}) | fields)

    known_before = exists(cache.shared(FACTS))
    journal.append(cache.shared(FACTS), updates())


def forget(cache: Cache, entries: Iterable[Entry]) -> None:
    if exists(cache.shared(FACTS)):
        journal.append(cache.shared(FACTS), ((_journal_key(entry), None) for entry in entries))


def with_facts(entry: Entry, facts: Facts) -> Entry:
    known = facts.get(_journal_key(entry))
    if not known:
        return entry
    row: list[Any] = list(entry)
    others = {}
    for name, value in without_values(known).items():
        if name not in _FIELDS:
            others[name] = value
        elif not (name == "gpu" and entry.gpu):  # the GPU named in the entry's files wins
            position, convert = _FIELDS[name]
            row[position] = convert(value)
    others.pop(_PLACE, None)
    row[_OTHERS] = others or None
    # After a kernel is edited, FlagGems' tables no longer show which timings belong to a winner.
    if entry.latency_ms is None and "latency_ms" in known:
        row[_LATENCY] = measured(known["latency_ms"])
    # Some entries, such as Triton's tunings, do not name their compiler in their files.
    if entry.producer is None and "producer" in known and KINDS[entry.kind].has_producer:
        row[_PRODUCER] = as_text(known["producer"])
    return tuple.__new__(Entry, row)  # `_replace` is several times slower, and this runs for every entry


def _as_time(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < LATEST_TIME else None


_FIELDS: dict[str, tuple[int, Callable[[object], object]]] = {
    name: (Entry._fields.index(name), as_text if name in _TEXTS else _as_time) for name in (*_TEXTS, *_TIMES)
}
_OTHERS, _PRODUCER, _LATENCY = map(Entry._fields.index, ("facts", "producer", "latency_ms"))


def checksums_of(entry: Entry, files: Files, path: str) -> Checksums | None:
    """Checksums of an entry that is stored or staged at `path`.

    Builds are not reproducible, so the checksums apply only to this write of the entry (see
    `Format.publication`), and a rebuild is not reported as damage.
    """
    adapter = FORMATS[entry.family]
    publication = adapter.publication(entry, files, path)
    mark = adapter.written_last(entry, files)  # only a list of the other files, which may be shortened
    # One string, because a dictionary for each of 100,000 entries would take a hundred megabytes.
    sums = "/".join(
        f"{file.sha256[:_CHECKSUM_DIGITS]} {name.replace('/', _SLASH_IN_NAME)}"
        for name, file in files.items()
        if name != mark
    )
    return None if publication is None else (f"{_subject(entry)}/{publication}", sums)


def checksums_for(entry: Entry, files: Files, recorded: Facts) -> dict[str, str]:
    """The first digits of each file's SHA-256, if they were recorded for this write of the entry."""
    if not recorded:
        return {}
    publication = FORMATS[entry.family].publication(entry, files, entry.path)
    sums = as_text(recorded.get(f"{_subject(entry)}/{publication}", {}).get("sha256")) or ""
    parts = (part.partition(" ") for part in sums.split("/"))
    return {name.replace(_SLASH_IN_NAME, "/"): digits for digits, _, name in parts if name}


def checked(entry: Entry, files: Files, recorded: Facts) -> Entry:
    """The entry with its digest, and with any damage that only its contents show."""
    if entry.state == "ok" and (
        problem := FORMATS[entry.family].check(entry, files) or checksum_mismatch(entry, files, recorded)
    ):
        entry = entry._replace(state="damaged", problem=problem)
    return entry._replace(digest=exact_digest(files))


def checksum_mismatch(entry: Entry, files: Files, recorded: Facts) -> str | None:
    for name, digits in checksums_for(entry, files, recorded).items():
        if name in files and not files[name].sha256.startswith(digits):
            return f"{name} does not match the checksum recorded when the entry was written"
    return None


def record_checksums(cache: Cache, checksums: Iterable[Checksums]) -> None:
    journal.append(
        cache.shared(CHECKSUMS), ((journal_key, {"sha256": sums}) for journal_key, sums in checksums)
    )


def forget_checksums(cache: Cache, entries: Sequence[Entry]) -> None:
    journal.append(
        cache.shared(CHECKSUMS), ((journal_key, None) for journal_key in load_checksums(cache, entries))
    )


def subjects_of_unknown_kinds(cache: Cache) -> set[bytes]:
    """The journal subjects of entries whose kinds only a later release knows, so that no scan finds them."""
    known = "|".join(map(re.escape, KINDS))
    unknown_place = re.compile(rf'"{_PLACE}":\["(?!(?:{known})")'.encode())
    with suppress(FileNotFoundError), open(cache.shared(FACTS), "rb") as file:
        return {line[journal.SUBJECT] for line in lines_of(file) if unknown_place.search(line)}
    return set()
