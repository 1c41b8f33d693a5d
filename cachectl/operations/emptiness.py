"""Telling an empty root from a mistyped one, and a selector that finds nothing from one that finds no fault."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from cachectl.entry import Entry
from cachectl.errors import BadInput
from cachectl.filesystem import list_directory
from cachectl.formats import FORMATS, frameworks
from cachectl.locations import Locations
from cachectl.select import Selector, no_match
from cachectl.sources.file_types import is_ignored
from cachectl.store.live import Live


def why_empty(live: Live) -> str | None:
    """For caches without entries, where a mistake may be the cause."""
    root = live.locations.root
    return f"the root {root} does not exist" if root and not os.path.exists(root) else _unrecognised(live)


def require_recognised(live: Live) -> None:
    """For caches without entries. Empty and missing ones pass, but not those that hold other things."""
    if cause := _unrecognised(live):
        raise BadInput(cause)


def _unrecognised(live: Live) -> str | None:
    if _is_no_root(live.locations):
        *others, last = (f"{FORMATS[family].directory_in_root}/" for family in frameworks())
        return f"{live.locations.root} is not a root that holds {', '.join(others)} and {last}; read it with --in"
    for cache in (cache for cache in live.locations.caches if cache.family in frameworks()):
        if strangers := [path for path in live.scan(cache).unknown if not is_ignored(os.path.basename(path))]:
            return (
                f"{cache.path} holds no {cache.family} entry that cachectl knows, only the likes of {min(strangers)}; "
                "`cachectl status` shows what chose that path"
            )
    return None


def _is_no_root(locations: Locations) -> bool:
    """A directory of other things is a root once cachectl or a framework has used it as one."""
    root = locations.root
    if not root or not os.path.isdir(root):
        return bool(root and os.path.exists(root))
    if any(map(os.path.isdir, [locations.store, *(cache.path for cache in locations.caches)])):
        return False
    return not all(is_ignored(child.name) for child in list_directory(root))


def require_matches(
    selector: Selector, entries: list[Entry], choose: Callable[[Selector], list[Entry]]
) -> None:
    """For a check. Each name counts by itself, or a mistyped one would pass behind the others."""
    for part in [dataclasses.replace(selector, names=[name]) for name in selector.names] or [selector]:
        if part and not choose(part):
            raise no_match(part, entries)
