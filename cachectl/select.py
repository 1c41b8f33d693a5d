"""Choosing entries by name, id, kind, origin, config and age."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cachectl.entry import FAMILY_OF, KINDS, Entry
from cachectl.errors import NoMatch, UsageError
from cachectl.units import parse_age

_ID_PREFIX = re.compile(r"[0-9a-f]{8,64}")
_LISTS = ("names", "kind", "producer", "arch", "gpu", "config")


@dataclass(frozen=True)
class Selector:
    """An entry must pass every field that is set, by matching any of that field's values.

    `config` is the exception: all of its `K=V` pairs must hold. A lone string stands for a list of one.
    """

    names: Sequence[str] = ()  # names, globs and id prefixes
    kind: Sequence[str] = ()  # kinds or families
    producer: Sequence[str] = ()
    arch: Sequence[str] = ()
    gpu: Sequence[str] = ()
    config: Sequence[str] = ()
    older_than: str | float | None = None
    unused_for: str | float | None = None
    used_by: str | None = None

    def __post_init__(self) -> None:
        for field in _LISTS:
            value = getattr(self, field)
            object.__setattr__(self, field, (value,) if isinstance(value, str) else tuple(value or ()))
        for kind in self.kind:
            if not _kinds_named(kind):
                raise UsageError(f"unknown kind {kind!r}; use a family such as triton, or {', '.join(KINDS)}")
        for pair in self.config:
            if "=" not in pair:
                raise UsageError(f"--config takes KEY=VALUE, as in num_warps=4, not {pair!r}")
        for age in (self.older_than, self.unused_for):
            parse_age(0 if age is None else age)

    def __bool__(self) -> bool:
        return self != _EVERYTHING

    def __str__(self) -> str:
        """As it would be typed."""
        values = {
            name: value if name in _LISTS else [value]
            for name, value in vars(self).items()
            if value is not None
        }
        options = (
            f"--{name.replace('_', '-')} {each}"
            for name in values
            if name != "names"
            for each in values[name]
        )
        return " ".join([*self.names, *options])

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds that `kind` names; none if it is unset."""
        return frozenset(found for kind in self.kind for found in _kinds_named(kind))

    def apply(self, entries: Sequence[Entry], used: Collection[str] | None = None) -> list[Entry]:
        """Filter `entries`. `used` holds the ids that the run `used_by` needs."""
        if self.unused_for is not None and entries and all(entry.last_used is None for entry in entries):
            raise NoMatch(
                "no hooked run has recorded use here, so --unused-for cannot tell; "
                "run jobs with CACHECTL_MODE=track, or use --older-than, which goes by creation"
            )
        chosen = _named(entries, self.names) if self.names else list(entries)
        for test in self._tests():
            chosen = list(filter(test, chosen))
        return chosen if used is None else [entry for entry in chosen if entry.id in used]

    def _tests(self) -> Iterator[Callable[[Entry], bool]]:
        if kinds := self.kinds:
            yield lambda entry: entry.kind in kinds
        if self.producer:
            yield lambda entry: any(_has_words(entry.producer, wanted) for wanted in self.producer)
        if self.gpu:
            yield lambda entry: any(_has_words(entry.gpu, wanted) for wanted in self.gpu)
        if self.arch:
            yield lambda entry: any(_is_arch(entry.arch, wanted) for wanted in self.arch)
        if self.config:
            yield lambda entry: all(_has_setting(entry, pair) for pair in self.config)
        if self.older_than is not None:
            made_before = time.time() - parse_age(self.older_than)
            yield lambda entry: entry.created is not None and entry.created < made_before
        if self.unused_for is not None:
            used_before = time.time() - parse_age(self.unused_for)
            yield lambda entry: entry.last_used is not None and entry.last_used < used_before


_EVERYTHING = Selector()


def base_arch(arch: str | None) -> str | None:
    """`sm_90` for `sm_90a`: releases differ in the suffix they build for on one GPU."""
    return arch.rstrip("af") if arch and arch.startswith("sm_") else arch


def no_match(selector: Selector, entries: Sequence[Entry]) -> NoMatch:
    """The error for a selector that found nothing, with names that come close."""
    from difflib import get_close_matches

    known = sorted({name for entry in entries for name in (entry.name, entry.function) if name})
    near: dict[str, None] = {}
    for wanted in selector.names:
        if wanted not in known:
            near |= dict.fromkeys(get_close_matches(wanted, known) + [n for n in known if wanted in n][:3])
    advice = f"did you mean {', '.join(near)}?" if near else "`cachectl ls` shows what is there"
    for wanted in (name for name in selector.names if not near and name not in known):
        if os.path.exists(wanted) or wanted.endswith(".parquet"):
            advice = "a path goes after --in, --root or -o"
        elif re.fullmatch("[0-9a-f]{3,7}", wanted):
            advice = "an id needs at least 8 digits"
    return NoMatch(f"nothing matches {selector}; {advice}")


def _kinds_named(text: str) -> list[str]:
    return [kind for kind in KINDS if FAMILY_OF[kind] == text or fnmatchcase(kind, text)]


def _named(entries: Sequence[Entry], patterns: Sequence[str]) -> list[Entry]:
    known = {entry.name for entry in entries} | {entry.label for entry in entries if entry.function}
    known |= {entry.function for entry in entries}
    names: set[str] = set()
    ids: set[str] = set()
    for pattern in patterns:
        if pattern in known:
            names.add(pattern)
        elif _ID_PREFIX.fullmatch(pattern):
            found = {entry.id for entry in entries if entry.id.startswith(pattern)}
            if len(found) > 1:
                raise NoMatch(f"{len(found)} ids start with {pattern}; give more digits")
            ids |= found
        else:
            names.update(name for name in known if name and fnmatchcase(name, pattern))
    return [
        entry
        for entry in entries
        if entry.name in names
        or entry.id in ids
        or (entry.function and (entry.function in names or entry.label in names))
    ]


def _has_words(value: str | None, wanted: str) -> bool:
    """`H200` matches `NVIDIA H200`, and `triton 3.6` matches `triton 3.6.0`, but `H20` and `3.60` do not."""
    if value is None:
        return False
    value, wanted = value.lower(), wanted.lower()
    return fnmatchcase(value, wanted) or bool(re.search(rf"(^|[ -]){re.escape(wanted)}($|[ ._+-])", value))


def _is_arch(arch: str | None, wanted: str) -> bool:
    wanted = re.sub(r"^(?:sm)?(?=\d)", "sm_", wanted.lower())
    return arch is not None and (fnmatchcase(arch, wanted) or base_arch(arch) == wanted)


def _has_setting(entry: Entry, pair: str) -> bool:
    name, _, wanted = (part.strip() for part in pair.partition("="))
    if not entry.config or name not in entry.config:
        return False
    value = entry.config[name]
    if isinstance(value, str):
        return value == wanted
    if isinstance(value, int | float):  # SQLite keeps booleans as 0 and 1
        try:
            return float({"true": "1", "false": "0"}.get(wanted.lower(), wanted)) == value
        except ValueError:
            return False
    return str(value).replace(" ", "").lower() == wanted.replace(" ", "").lower().replace("null", "none")
