"""`Entry`: the common model that every cache format is converted to."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from cachectl.formats import KINDS
from cachectl.model.names import KernelName
from cachectl.model.program_keys import is_program_id, native_key, program_in
from cachectl.util.units import format_latency, format_size, plain, shortened

LATEST_TIME = 253_370_764_800  # the year 9999; later times cannot be printed
# Facts about an entry's program.
PROGRAM_ID = "program_id"  # tells apart the programs that share a key
# The fact by which an entry is found under another key, after an edit that may leave its program as it was.
ALIAS = "alias"
NEEDS_HOOKS = "needs_hooks"  # true if it is known to depend on more than its key
# The fact with the `withdrawn_at` of each withdrawal that the remote listed when the entry was built.
SEEN_WITHDRAWALS = "seen_withdrawals"


class Entry(NamedTuple):
    """One thing that a framework compiled, tuned or measured. `None` means unknown.

    It is a tuple for speed: a listing builds 100,000 entries, and the index stores their fields directly.
    """

    id: str
    kind: str
    key: str
    path: str
    name: str | None = None
    signature: str | None = None
    producer: str | None = None
    arch: str | None = None
    gpu: str | None = None
    config: dict[str, Any] | None = None
    latency_ms: float | None = None
    size: int = 0
    files: int = 0  # 0 for a row or record that shares its file with others
    created: float | None = None  # seconds since the epoch
    state: str = "ok"
    problem: str | None = None  # why `state` is not "ok"
    links: tuple[str, ...] = ()  # shared by the related entries of one kernel; the first is the most specific
    mark: str = ""  # cheap fingerprint of the contents; observed facts apply only while it matches

    # Observed facts, which the native files lack.
    function: str | None = None
    arguments: str | None = None
    last_used: float | None = None
    facts: dict[str, Any] | None = None  # all other observed facts, such as `contended` and `validated`

    # Known once the contents have been read.
    digest: str | None = None
    code: str | None = None
    stamp: str | None = None  # the files' sizes and times when they were read
    points_to: str | None = None  # the directory that its absolute paths name, if that is not its own

    # Set by comparing it with the other entries of its state: see `store/versions.py`.
    superseded: bool = False

    # Why cachectl cannot tell whether the entry is intact. This is not damage, so `state` stays "ok".
    unknown: str | None = None
    is_unreadable: bool = False  # `unknown` is set because its files could not be read
    is_unsafe: bool = False  # it looks malicious, so the whole source that contains it is refused
    cache: str | None = None  # the label of its cache, unless that is the family's first cache

    # Of the device binary. Known once it has been read, or if a bundle states them: see `formats/resources.py`.
    registers: int | None = None
    stack_bytes: int | None = None
    shared_bytes: int | None = None

    def __repr__(self) -> str:
        signature = f"({self.signature})" if self.signature and self.arguments is None else ""
        words = [self.id[:8], self.kind, shortened(self.label + signature), format_latency(self.latency_ms)]
        marks = [self.state if self.state != "ok" else "", "superseded" if self.superseded else ""]
        return f"<Entry {plain(' '.join(filter(None, words + marks)))}>"

    @property
    def family(self) -> str:
        return self.kind.partition("-")[0]

    @property
    def cache_name(self) -> str:
        """The `Cache.name` of the cache that holds this entry."""
        return f"{self.family}:{self.cache}" if self.cache else self.family

    @property
    def copy_id(self) -> str:
        """Like `id`, but it differs between the copies that several caches of one family hold."""
        return copy_id(self.id, self.cache)

    @property
    def native_id(self) -> str:
        """The id under the framework's own key, which all programs with that key share."""
        return entry_id(self.kind, native_key(self.key)) if program_in(self.key) else self.id

    @property
    def program_id(self) -> str | None:
        stated = self.fact(PROGRAM_ID)
        return program_in(self.key) or (stated if is_program_id(stated) else None)

    def under(self, key: str) -> Entry:
        """The same entry under another key. A program that the old key named is kept as a fact."""
        if key == self.key:
            return self
        known = self.with_facts({PROGRAM_ID: self.program_id} if self.program_id else {})
        return known._replace(id=entry_id(self.kind, key), key=key)

    def with_facts(self, facts: Mapping[str, Any]) -> Entry:
        return self._replace(facts={**(self.facts or {}), **facts}) if facts else self

    @property
    def label(self) -> str:
        """The name to show to the user."""
        if self.function and self.arguments is not None:
            return f"{self.function}({self.arguments})"
        return self.function or self.name or "?"

    @property
    def module(self) -> str | None:
        return self._text("module") or self._replay_name()[0]

    @property
    def qualname(self) -> str | None:
        return self._text("qualname") or self._replay_name()[1]

    @property
    def source(self) -> str | None:
        """Where the function is defined, as `file:line`."""
        return self._text("location")

    @property
    def build_seconds(self) -> float | None:
        """What compiling or tuning it cost, if a hooked run built it."""
        seconds = measured(self.fact("build_seconds"))
        return None if seconds is None or seconds < 0 else seconds

    @property
    def built_at(self) -> float | None:
        """When a hooked run built it. It survives any copy, and so identifies the build. Clocks may differ."""
        return measured(self.fact("built_at"))

    @property
    def kernel(self) -> KernelName:
        if not self.facts:
            return KernelName(self.function or self.name)
        twin = self.fact("twin") if isinstance(self.fact("twin"), int) else 0
        return KernelName(self.function or self.name, self.module, self.qualname, self.source, twin)

    def _text(self, name: str) -> str | None:
        value = self.fact(name)
        return value.encode("utf-8", "backslashreplace").decode() if isinstance(value, str) else None

    def _replay_name(self) -> tuple[str | None, str | None]:
        """Module and qualified name from the fact `replay`, for tunings recorded without those two facts."""
        name = self.fact("replay") if self.kind in KINDS and KINDS[self.kind].named_by_replay else None
        if not (isinstance(name, list) and name and isinstance(name[0], str) and name[0].isprintable()):
            return None, None
        module, _, qualname = name[0].partition("::")
        return module, qualname or None

    def fact(self, name: str) -> Any:
        return self.facts.get(name) if self.facts else None

    def flag(self, name: str) -> bool | None:
        return None if (value := self.fact(name)) is None else bool(value)

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "key": self.key,
            "name": self.name,
            "function": self.function,
            "module": self.module,
            "qualname": self.qualname,
            "source": self.source,
            "arguments": self.arguments,
            "signature": self.signature,
            "producer": self.producer,
            "arch": self.arch,
            "gpu": self.gpu,
            "config": self.config and strict_json(self.config),
            "latency_ms": self.latency_ms,
            "build_seconds": self.build_seconds,
            "size": self.size,
            "files": self.files,
            "path": self.path,
            "created": iso_time(self.created),
            "last_used": iso_time(self.last_used),
            "state": self.state,
            "problem": self.problem,
            "contended": self.flag("contended"),
            "validated": self.flag("validated"),
            "shortlisted": bool(self.fact("shortlisted")),
            "superseded": self.superseded,
            "unknown": self.unknown,
            "registers": self.registers,
            "stack_bytes": self.stack_bytes,
            "shared_bytes": self.shared_bytes,
        }


class File(NamedTuple):
    data: bytes
    sha256: str
    mode: int = 0o644

    def __repr__(self) -> str:
        return f"<File {format_size(len(self.data))}>"

    @classmethod
    def of(cls, data: bytes, mode: int = 0o644) -> File:
        return tuple.__new__(cls, (data, hashlib.sha256(data).hexdigest(), mode))  # quicker than `cls()`


# An entry's contents in portable form, by file name. Rows and records are one JSON file.
Files = Mapping[str, File]


class Candidate(NamedTuple):
    config: dict[str, Any]
    latency_ms: float | None  # None: it failed


def entry_id(kind: str, key: str) -> str:
    return text_digest(f"{kind}\0{key}")


def copy_id(id: str, label: str | None) -> str:
    return text_digest(f"{label}\0{id}") if label else id


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def fingerprint(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def exact_digest(files: Files) -> str:
    """A digest of file names and contents.

    Modes are left out: archives lose them, and no framework needs them.
    """
    return text_digest("".join([f"{name}\0{files[name].sha256}\n" for name in sorted(files)]))


def measured(value: object) -> float | None:
    """A usable timing, or None for the infinity or NaN of a failed candidate."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < 1e300 else None


def strict_json(value: Any) -> Any:
    """Spell infinity and NaN as text, since JSON has no such numbers."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value


def iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else _iso_second(int(seconds))


@lru_cache(maxsize=4096)
def _iso_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
