"""Where each cache and the store lie, and why there."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from cachectl.entry import FAMILIES

SHARED_DIR = ".cachectl"
_DIRECTORY_IN_ROOT = {family: family for family in FAMILIES} | {"benchmark": "benchmarks"}
_RECORDED_VARIABLES = (
    "CACHECTL_RECORDED_DIR",
    "FLAGGEMS_PERF_AUTOTUNE_RECORD_DIR",
    "FLAGGEMS_PERF_AUTOTUNE_REPLAY_DIR",
)


class Cache(NamedTuple):
    family: str
    path: str
    source: str  # the flag or variable that chose it, or "default"
    file: str | None = None  # set when the cache is this one file in `path`
    writable: bool = True  # False for the later roots of tilelang's list
    unreachable: str | None = None  # why cachectl cannot manage it

    def shared(self, *names: str) -> str:
        """A path among the locks, staging and facts that all users of this cache share."""
        return os.path.join(self.path, SHARED_DIR, *names)


class Locations(NamedTuple):
    caches: tuple[Cache, ...]
    store: str
    root: str | None = None

    @classmethod
    def resolve(
        cls, root: str | os.PathLike[str] | None = None, env: Mapping[str, str] = os.environ
    ) -> Locations:
        if root is not None and os.fspath(root):
            return cls.of_root(os.fspath(root), "--root")
        if env.get("CACHECTL_ROOT"):
            return cls.of_root(env["CACHECTL_ROOT"], "CACHECTL_ROOT")
        data_home = env.get("XDG_DATA_HOME") or _home(env, ".local/share")
        store = absolute(env.get("CACHECTL_STORE") or os.path.join(data_home, "cachectl"))
        benchmarks = Cache("benchmark", os.path.join(store, "benchmarks"), "default")
        return cls((*_tilelang(env), _triton(env), _flaggems(env), _recorded(env, store), benchmarks), store)

    @classmethod
    def of_root(cls, root: str, source: str) -> Locations:
        root = absolute(root)
        caches = (Cache(f, os.path.join(root, name), source) for f, name in _DIRECTORY_IN_ROOT.items())
        return cls(tuple(caches), os.path.join(root, SHARED_DIR), root)

    def cache(self, family: str) -> Cache:
        """The cache that entries of this family are written to."""
        return next(cache for cache in self.caches if cache.family == family)

    def environment(self) -> dict[str, str | None]:
        """Variables that point the frameworks at these caches. None means: unset it."""
        flaggems = self.cache("flaggems")
        variables: dict[str, str | None] = {
            "TILELANG_CACHE_DIR": ":".join(c.path for c in self.caches if c.family == "tilelang"),
            "TRITON_CACHE_DIR": self.cache("triton").path,
        }
        if flaggems.file:
            variables["FLAGGEMS_DB_URL"] = f"sqlite:///{os.path.join(flaggems.path, flaggems.file)}"
        else:
            variables["FLAGGEMS_CACHE_DIR"] = flaggems.path
        if self.root:
            variables |= {"FLAGGEMS_DB_URL": None, "CACHECTL_ROOT": self.root}
        return variables


def absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))


def index_directory(env: Mapping[str, str] = os.environ) -> str:
    return os.path.join(env.get("XDG_CACHE_HOME") or _home(env, ".cache"), "cachectl")


def _home(env: Mapping[str, str], below: str) -> str:
    home = env.get("HOME") or os.path.expanduser("~")
    # A uid with neither HOME nor a passwd entry must not get a directory called "~".
    return os.path.join("/nonexistent" if home == "~" else home, below)


def _tilelang(env: Mapping[str, str]) -> list[Cache]:
    roots = dict.fromkeys(absolute(root) for root in env.get("TILELANG_CACHE_DIR", "").split(":") if root)
    listed = [Cache("tilelang", root, "TILELANG_CACHE_DIR", writable=i == 0) for i, root in enumerate(roots)]
    return listed or [Cache("tilelang", _home(env, ".tilelang/cache"), "default")]


def _triton(env: Mapping[str, str]) -> Cache:
    if env.get("TRITON_CACHE_DIR"):
        return Cache("triton", absolute(env["TRITON_CACHE_DIR"]), "TRITON_CACHE_DIR")
    if env.get("TRITON_HOME"):
        return Cache("triton", os.path.join(absolute(env["TRITON_HOME"]), ".triton/cache"), "TRITON_HOME")
    return Cache("triton", _home(env, ".triton/cache"), "default")


def _flaggems(env: Mapping[str, str]) -> Cache:
    cache = Cache("flaggems", _home(env, ".flaggems"), "default")
    if env.get("FLAGGEMS_CACHE_DIR"):
        cache = Cache("flaggems", absolute(env["FLAGGEMS_CACHE_DIR"]), "FLAGGEMS_CACHE_DIR")
    if not env.get("FLAGGEMS_DB_URL"):
        return cache
    scheme, _, rest = env["FLAGGEMS_DB_URL"].partition(":///")
    file = rest.partition("?")[0].removeprefix("file:")
    if scheme.partition("+")[0] != "sqlite" or file in ("", ":memory:"):
        # The URL may hold a password, so it is never repeated.
        return cache._replace(source="FLAGGEMS_DB_URL", unreachable="FLAGGEMS_DB_URL is not an SQLite file")
    directory, name = os.path.split(absolute(file))
    return Cache("flaggems", directory, "FLAGGEMS_DB_URL", file=name)


def _recorded(env: Mapping[str, str], store: str) -> Cache:
    for variable in _RECORDED_VARIABLES:
        if env.get(variable):
            return Cache("recorded", absolute(env[variable]), variable)
    return Cache("recorded", os.path.join(store, "recorded"), "default")
