"""Finding the bundles and caches in a file or directory, by content."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack

from cachectl.errors import BadInput
from cachectl.filesystem import list_directory
from cachectl.formats import FORMATS
from cachectl.formats.shared_files import SharedFileFormat
from cachectl.locations import SHARED_DIR, Cache, Locations
from cachectl.sources.addresses import is_remote
from cachectl.store.bundle import Bundle
from cachectl.store.live import Live
from cachectl.store.parquet_parts import MAGIC
from cachectl.store.state import State

_MAX_DEPTH = 6  # of directories and archives together
_NEVER_SEARCHED = (SHARED_DIR, ".git", "__MACOSX")


def find_states(
    path: str, stack: ExitStack, notify: Callable[[str], None], name: str | None = None
) -> list[State]:
    """Archives are unpacked into temporary directories that last as long as `stack`. `name` is for messages."""
    return _Finder(stack, notify).given(os.path.realpath(path), name or path)


class _Finder:
    def __init__(self, stack: ExitStack, notify: Callable[[str], None]) -> None:
        from cachectl.sources import archives

        self._stack, self._notify = stack, notify
        self._is_archive, self._unpacker = archives.is_archive, archives.Unpacker()
        self._temporary = False

    def given(self, path: str, name: str) -> list[State]:
        if not os.path.exists(path):
            raise BadInput(f"{name} does not exist")
        if os.path.isdir(path):
            return self._in_directory(path, name, 0)
        if not os.path.isfile(path):
            raise BadInput(f"{name} is not a regular file; save it to one first")
        found = self._in_file(path, name, 0)
        return [self._single_file(path, name)] if found is None else found

    def _live(self, caches: list[Cache], name: str) -> Live:
        return Live(
            Locations(tuple(caches), ""), name=name, use_index=not self._temporary, notify=self._notify
        )

    def _single_file(self, path: str, name: str) -> State:
        adapters = [adapter for adapter in FORMATS.values() if isinstance(adapter, SharedFileFormat)]
        # By name as a last resort, so that a broken file is told what is wrong with it.
        for adapter in [a for a in adapters if a.recognises(path)] or [
            a for a in adapters if path.endswith(a.suffix)
        ]:
            cache = Cache(adapter.family, os.path.dirname(path), name, file=os.path.basename(path))
            state = self._live([cache], name)
            scan = state.scan(cache)
            if broken := next((entry for entry in scan.entries if entry.key == cache.file), None):
                raise BadInput(f"{name}{(broken.problem or '').removeprefix(broken.key)}")
            if scan.entries or not scan.unknown:
                return state
        raise BadInput(
            f"{name} is not a bundle, a zip or tar, a FlagGems database, recorded configs or benchmarks"
        )

    def _in_file(self, path: str, name: str, depth: int) -> list[State] | None:
        if path.endswith(".db"):  # only SQLite may open these
            return [self._single_file(path, name)] if FORMATS["flaggems"].recognises(path) else None
        with open(path, "rb") as file:
            start = file.read(512)
        # A compressed log or a wheel beside the bundles is not unpacked.
        if self._is_archive(start) and (depth == 0 or path.endswith((".zip", ".tgz")) or ".tar" in path[-8:]):
            import tempfile

            directory = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="cachectl-"))
            self._unpacker.unpack(path, name, directory)
            self._temporary = True
            return self._in_directory(directory, name, depth + 1)
        return [Bundle(path, name=name)] if start.startswith(MAGIC) or path.endswith(".parquet") else None

    def _in_directory(self, path: str, name: str, depth: int) -> list[State]:
        if is_remote(path):
            from cachectl.sources.remote import Remote

            return [Remote.at(path, self._notify)]
        root = Locations.of_root(path, name).caches
        if any(
            not os.path.islink(c.path) and _holds(c.family, c.path) for c in root if _is_compiled(c.family)
        ):
            return [self._live(list(root), name)]
        bare = [Cache(family, path, name) for family in FORMATS if _holds(family, path)]
        states: list[State] = [self._live(bare, name)] if bare else []
        if depth < _MAX_DEPTH and not any(_is_compiled(cache.family) for cache in bare):
            for child in sorted(list_directory(path), key=lambda child: child.name):
                inner = os.path.join(name, child.name)
                if child.is_dir(follow_symlinks=False) and child.name not in _NEVER_SEARCHED:
                    states += self._in_directory(child.path, inner, depth + 1)
                elif child.is_file() and not child.name.startswith("."):
                    states += self._in_file(child.path, inner, depth + 1) or []
        return states


def _holds(family: str, path: str) -> bool:
    return os.path.isdir(path) and FORMATS[family].recognises(path)


def _is_compiled(family: str) -> bool:
    """Whether a framework fills such a directory, so that bundles need not be looked for in it."""
    return family in ("tilelang", "triton", "flaggems")
