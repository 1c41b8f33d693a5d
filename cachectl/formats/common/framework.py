"""What a format declares about its framework, apart from how its files are read and written."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from cachectl.cache import Cache, absolute, in_home
from cachectl.entry import Entry
from cachectl.formats.common.kinds import Kind


class Framework:
    """The defaults suit a framework with one cache directory, which one variable names."""

    family: str
    kinds: tuple[Kind, ...]
    variable: str | None = None  # the environment variable that names the cache's directory
    default_directory: str | None = None  # below the home directory; None keeps the cache in the store
    subdirectory = ""  # where the entries lie inside the cache, if the framework keeps other things beside it
    ignored_names: tuple[str, ...] = ()  # what the framework keeps beside its entries, and cachectl ignores
    distributions: tuple[str, ...] = ()  # the names under which pip may have installed the compiler
    native_libraries: tuple[str, ...] = ()  # globs, relative to the package, of the compiler's own library
    generic_name: str | None = None  # the symbol that unrelated kernels have unless their author renames it
    key_covers_build = True  # False if two builds of one release share their entries
    mark_is_code_hash = False  # whether two kernels with equal marks have the same generated code

    @property
    def directory_in_root(self) -> str:
        return self.family

    def locate(self, env: Mapping[str, str], store: str) -> list[Cache]:
        """The caches that the framework uses in this environment. New entries go to the first.

        A further cache needs a `label`, unless it is a read-only fallback. It may be of another family,
        where this framework gives another one a directory of its own.
        """
        if self.variable and env.get(self.variable):
            return [Cache(self.family, absolute(env[self.variable]), self.variable)]
        if self.default_directory:
            return [Cache(self.family, in_home(env, self.default_directory), "default")]
        return [Cache(self.family, os.path.join(store, self.directory_in_root), "default")]

    def locate_in_root(self, root: str, source: str) -> list[Cache]:
        return [Cache(self.family, os.path.join(root, self.directory_in_root), source)]

    def variables(self, caches: Sequence[Cache], in_root: bool) -> dict[str, str | None]:
        """The variables that make the framework use these caches. None means: unset it."""
        return {self.variable: caches[0].path} if self.variable else {}

    def variables_for_hooks(self, is_installed: bool, notify: Callable[[str], None]) -> dict[str, str]:
        """Further variables that `cachectl env` sets, because it also turns the hooks on."""
        return {}

    def installed_version(self) -> str | None:
        """The version that the installed compiler writes into its cache. This must not import the compiler."""
        if not self.distributions:
            return None
        from importlib import metadata

        for distribution in self.distributions:
            with suppress(metadata.PackageNotFoundError):
                return metadata.version(distribution)
        return None

    def import_notes(self, cache: Cache, written: Sequence[Entry], kinds: Collection[str]) -> list[str]:
        """What the user must still do before the framework uses an import. `kinds` are all that it offered."""
        return []

    def cpu_of(self, entry: Entry) -> str | None:
        """The CPU architecture that the entry is for, if its key says."""
        return None

    def target_of(self, entry: Entry) -> str | None:
        """The GPU or architecture that the entry's files name, spelt as in the fact `target`."""
        return entry.arch and entry.arch.removesuffix("a")
