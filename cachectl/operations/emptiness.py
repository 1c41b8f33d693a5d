"""Catching typos: a root that only seems empty, and a name that passes a check by matching nothing."""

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
    """For caches without entries: the likely mistake, such as a wrong root, or None."""
    root = live.locations.root
    return f"the root {root} does not exist" if root and not os.path.exists(root) else _unrecognised(live)


def require_recognised(live: Live) -> None:
    """For caches without entries: raise if they hold unrecognised files. Empty or missing caches pass."""
    if cause := _unrecognised(live):
        raise BadInput(cause)


def _unrecognised(live: Live) -> str | None:
    if _is_no_root(live.locations):
        *others, last = (f"{FORMATS[family].directory_in_root}/" for family in frameworks())
        return f"{live.locations.root} is not a root that holds {', '.join(others)} and {last}; read it with --in"
    for cache in (cache for cache in live.locations.caches if cache.family in frameworks()):
        if unknown := [path for path in live.scan(cache).unknown if not is_ignored(os.path.basename(path))]:
            return (
                f"{cache.path} holds no {cache.family} entry that cachectl knows, only other files "
                f"such as {min(unknown)}; `cachectl status` shows what chose that path"
            )
    return None


def _is_no_root(locations: Locations) -> bool:
    """Whether the root is a file, or a directory of unrelated files that was never used as a root."""
    root = locations.root
    if not root or not os.path.isdir(root):
        return bool(root and os.path.exists(root))
    if any(map(os.path.isdir, [locations.store, *(cache.path for cache in locations.caches)])):
        return False
    return not all(is_ignored(child.name) for child in list_directory(root))


def require_matches(
    selector: Selector, entries: list[Entry], choose: Callable[[Selector], list[Entry]]
) -> None:
    """Raise unless each name matches something. Otherwise a check would silently skip a mistyped name."""
    for part in [dataclasses.replace(selector, names=[name]) for name in selector.names] or [selector]:
        if part and not choose(part):
            raise no_match(part, entries)
