"""Writing a state's entries to one bundle."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cachectl.entry import Entry, Files
from cachectl.errors import CachectlError
from cachectl.filesystem import make_directories, replacing
from cachectl.store.bundle_writer import packing_order, write_bundle, write_listing
from cachectl.store.state import Progress, State, coded, no_progress


class Export(NamedTuple):
    path: str
    entries: int
    size: int  # of the entries
    file_size: int
    damaged: list[Entry]  # left out
    families: set[str]

    def to_json(self) -> dict[str, Any]:
        shown = {name: getattr(self, name) for name in ("entries", "path", "size", "file_size")}
        return shown | {"skipped": len(self.damaged)}


def export(
    state: State,
    entries: Sequence[Entry],
    path: str,
    *,
    with_files: bool = True,
    progress: Progress = no_progress,
) -> Export:
    """`path` is replaced in one step, or not at all."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise CachectlError(f"{path} is not a file; name the bundle to write, as in -o kernel-cache.parquet")
    damaged, sizes, families = [], [], set()

    def sound() -> Iterator[tuple[Entry, Files]]:
        for entry, files in progress(state.read(packing_order(entries)), "Exporting", len(entries)):
            if entry.state == "ok":
                sizes.append(entry.size)
                families.add(entry.family)
                yield entry, files
            else:
                damaged.append(entry)

    make_directories(os.path.dirname(target))
    with replacing(target) as temporary:
        if with_files:
            write_bundle(temporary, sound())
        else:  # the code digests let `diff` work without the contents
            write_listing(temporary, [coded(*pair) for pair in sound()])
    return Export(path, len(sizes), sum(sizes), os.path.getsize(target), damaged, families)
