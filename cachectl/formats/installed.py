"""Which compilers are installed beside cachectl, found without importing them."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec

from cachectl.formats import MANAGED
from cachectl.formats.spec import Framework
from cachectl.model.cache import index_directory
from cachectl.model.entry import text_digest
from cachectl.util.filesystem import read_file, replace_file

_DIGITS = 16


def installed_versions() -> dict[str, str]:
    """By family, the version that each installed compiler writes into its cache."""
    return {family: version for family, spec in MANAGED.items() if (version := installed_version(spec))}


def installed_version(spec: Framework) -> str | None:
    from importlib import metadata

    with suppress(OSError, ImportError, ValueError):
        if spec.version_file and (package := find_spec(spec.family)) and package.origin:
            relative, pattern = spec.version_file
            path = os.path.normpath(os.path.join(os.path.realpath(package.origin), relative))
            if stated := re.search(pattern, read_file(path).decode()):
                return stated[1]
    for distribution in spec.distributions:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def variables_for_hooks(notify: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Additional variables that `cachectl env` sets, because it also turns the hooks on."""
    for spec in MANAGED.values():
        if spec.tuning_variables and not installed_version(spec):
            reason = "it uses stored tunings only in a Python that has both"
            notify(f"{spec.title} is not installed beside cachectl; {reason}")
        else:
            yield from spec.tuning_variables.items()


def is_other_version(producer: str | None, installed: dict[str, str]) -> bool:
    """True only if the entry's compiler is installed, and its version is known to differ from `producer`."""
    compiler, _, version = (producer or "").partition(" ")
    if compiler not in installed or not version:
        return False
    if version.startswith("<"):  # only an upper bound is known
        return _numbers(installed[compiler]) >= _numbers(version)
    # Compare only the common parts: FlagGems records just `3.6`, Triton omits the local version, and tilelang
    # writes `+` and `.` in the local version as `_`.
    made, have = (re.split(r"[.+_-]", text) for text in (version, installed[compiler]))
    shared = min(len(made), len(have))
    return made[:shared] != have[:shared]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


def installed_build(compiler: str) -> str | None:
    """A hash of the compiler's native library, which tells two builds with the same version apart."""
    with suppress(OSError, ImportError, ValueError):
        path = _native_library(compiler)
        return path and (_remembered_hash(path) or _new_hash(path))
    return None


def start_finding_build(compiler: str) -> Callable[[], str | None]:
    """Returns a function that waits for `installed_build`. If the library must be read, a thread does that."""
    find = cache(partial(installed_build, compiler))
    thread = threading.Thread(target=find, name="cachectl-hash", daemon=True)
    with suppress(OSError, ImportError, ValueError, RuntimeError):
        if (path := _native_library(compiler)) and not _remembered_hash(path):
            thread.start()

    def wait() -> str | None:
        if thread.is_alive():
            thread.join()
        return find()

    return wait


def _native_library(compiler: str) -> str | None:
    patterns = MANAGED[compiler].native_libraries
    spec = find_spec(compiler) if patterns else None
    packages = (spec and spec.submodule_search_locations) or ()
    found = (
        sorted(glob.glob(os.path.join(glob.escape(package), each)))
        for package in packages
        for each in patterns
    )
    return next((paths[0] for paths in found if paths), None)


def _note_of(path: str) -> str:
    """The library can be hundreds of megabytes, so its hash is cached until the file changes."""
    status = os.stat(path)
    look = f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return os.path.join(index_directory(), f"build-{text_digest(look)[:_DIGITS]}")


def _remembered_hash(path: str) -> str | None:
    with suppress(OSError, ValueError):
        if len(known := read_file(_note_of(path)).decode()) == _DIGITS:
            return known
    return None


def _new_hash(path: str) -> str:
    note = _note_of(path)
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(16 << 20):
            digest.update(chunk)
    build = digest.hexdigest()[:_DIGITS]
    with suppress(OSError):
        os.makedirs(os.path.dirname(note), exist_ok=True)
        replace_file(note, build.encode())
    return build
