"""Triton 3.0 and later, and its forks: one flat directory per key, holding a kernel, a tuning or modules."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

from cachectl.formats.base.binaries import check_structure
from cachectl.formats.base.directories import DirectoryFormat, written_at
from cachectl.formats.base.folder import (
    UNFINISHED,
    Folder,
    Unknown,
    first_file,
    first_text,
    is_same_directory,
)
from cachectl.formats.base.scan import Scan
from cachectl.formats.base.values import as_text
from cachectl.formats.triton import (
    KERNEL,
    KERNEL_LAYOUT,
    MODULE,
    MODULE_LAYOUT,
    OWN_KEY,
    SPEC,
    TUNING,
    TUNING_LAYOUT,
    contents,
)
from cachectl.model.cache import Cache
from cachectl.model.entry import NEEDS_HOOKS, PROGRAM_ID, Candidate, Entry, File, Files, entry_id, fingerprint
from cachectl.model.program_keys import native_key
from cachectl.util.filesystem import list_directory

_OWN_KEY = re.compile(OWN_KEY)
_NEWEST_RELEASE = (3, 9)
# Releases before 3.3 write no version, but spell their keys in ways that the later ones never look up. A
# development build may change its spelling ahead of its version, so a spelling gives only an upper bound.
_PRODUCER_BY_KEY_LENGTH = {32: "triton <3.0", 64: "triton <3.2", 43: "triton <3.3"}
_VERSION = re.compile(rb'"triton_version": *"([ -!#-~]*)"')
_ASSEMBLER_VERSION = re.compile(r"^\s*\.(?:version|ident)\s.*\n", re.MULTILINE)
_AMD_COMMENT = re.compile(r"\s;\s")
_LLVM_METADATA = re.compile(r",? !dbg !\d+|^!\d+ = (?:distinct )?!DI.*\n?", re.MULTILINE)
_MODULE_NAME = re.compile(r"(\w+_utils|\w*launcher\w*)(\.[\w-]+)?\.so")
_ASCEND_HEADERS = ("precompiled.h", "precompiled.h.gch")  # used only to build launchers
_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
_LOCATION = re.compile(
    r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"]|\([^()]*\))*\))*\)|^#loc.*\n?', re.MULTILINE
)
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
_SYMBOL = rf"@(?:{_STRING}|[\w$.]+)"
_LOCATION_TOKEN = rf' loc\((?:{_STRING}|[^()"]|\((?:{_STRING}|[^()"]|\([^()]*\))*\))*\)|\n#loc[^\n]*'
# Strings are matched whole, since inline assembly and messages may look like anything.
_TOKEN = re.compile(rf"{_LOCATION_TOKEN}|({_SYMBOL}|{_STRING})")
_HELPER = re.compile(rf"tt\.func private ({_SYMBOL})")


class Triton(DirectoryFormat):
    def ids(self, cache: Cache) -> Iterator[str]:
        for key in self.keys(cache):
            yield from (entry_id(kind, key) for kind in (KERNEL, TUNING))
            names = (file.name for file in list_directory(f"{cache.path}/{key}"))
            yield from (entry_id(MODULE, f"{key}/{name}") for name in names if name.endswith(".so"))

    def recognises(self, path: str) -> bool:
        return any(
            file.name.endswith((*contents.STAGE_SUFFIXES, ".so"))
            if _OWN_KEY.fullmatch(native_key(key))
            else contents.is_group(file.name)
            or (_MODULE_NAME.fullmatch(file.name) and file.name != "launcher_lib.so")
            for key in self.keys(Cache(self.family, path, path))
            for file in list_directory(f"{path}/{key}")
        )

    def classify(self, key: str, folder: Folder) -> str | None:
        names = folder.stats
        if "/" in key:
            return MODULE if names else None
        if contents.group_name(names):
            return KERNEL
        if first_file(TUNING_LAYOUT.files, names):
            return TUNING
        # Triton writes the group file last. Without one, this is a failed or running compile, unless the
        # binary and its metadata are there and no write is in progress.
        is_built = contents.binary_name(names) and contents.metadata_name(names) in names
        return KERNEL if is_built and not folder.scratch else None

    def examine_other(self, cache: Cache, key: str, folder: Folder, scan: Scan) -> None:
        names = [name for name in folder.stats if not name.startswith(".")]
        modules = [name for name in names if MODULE_LAYOUT.match(f"{key}/{name}")]
        if modules and (modules == names or _OWN_KEY.fullmatch(key)):
            for name in modules:
                found = self.look_at(cache, f"{key}/{name}")
                scan.entries += found.entries
                scan.add_others(found.others())
            scan.leftovers += [f"{folder.path}/{name}" for name in folder.scratch if UNFINISHED in name]
        elif _is_unfinished_compile(folder):
            scan.leftovers.append(folder.path)
        elif names and all(name in _ASCEND_HEADERS for name in names):
            scan.unknown.append(folder.path)
        else:
            raise Unknown("holds files that cachectl does not know")

    def is_known_layout(self, kind: str, key: str, folder: Folder) -> bool:
        names = [name for name in folder.stats if not name.startswith(".")]
        # A tuning does not name its release, and damage is unlikely to produce valid JSON of another shape.
        # So an unexpected tuning counts as an unknown layout.
        if kind != KERNEL or not all(name.endswith(contents.STAGE_SUFFIXES) for name in names):
            return False
        name = contents.metadata_name(names)
        metadata = contents.object_in(folder.read(name)) if name in names else {}
        release = re.findall(r"\d{1,9}", as_text(metadata.get("triton_version")) or "")[:2]
        is_known = contents.backend_of(metadata) in (None, "cuda", "hip", "maca", "npu")
        return is_known and tuple(map(int, release)) <= _NEWEST_RELEASE

    def publication(self, entry: Entry, files: Files, path: str) -> str | None:
        """A repair rewrites the group file, but only a build rewrites the metadata."""
        if contents.group_name(files):
            return written_at(path, contents.metadata_name(files))
        return super().publication(entry, files, path)

    def describe(self, kind: str, key: str, folder: Folder, fields: dict[str, Any]) -> None:
        fields["producer"] = _producer_by_key(kind, key)
        if kind == KERNEL:
            contents.describe_kernel(folder, fields)
        elif kind == TUNING:
            contents.describe_tuning(folder, fields)
        else:
            contents.describe_module(key.partition("/")[2], folder, fields)

    def require_portable(self, kind: str, folder: Folder) -> None:
        for name in filter(contents.is_group, folder.stats):
            children = contents.children_of(folder.read(name))
            if children is None or not all(child in folder.stats for child in children):
                raise Unknown(f"holds {name} in a form that cachectl does not know")

    def portable(self, entry: Entry, files: Files) -> tuple[Entry, Files]:
        for paths in contents.paths_in(files).values():
            places = {str(path).rpartition("/")[0] for path in paths.values()}
            if elsewhere := sorted(place for place in places if not is_same_directory(place, entry.path)):
                entry = entry._replace(points_to=as_text(elsewhere[0]) or ".")
        return entry, contents.pointing_to("", files)

    def localised(self, entry: Entry, files: Files, path: str) -> Files:
        return contents.pointing_to(entry.points_to or path, files)

    def check(self, entry: Entry, files: Files) -> str | None:
        group, metadata = contents.group_name(files), contents.metadata_in(files)
        # Check only the files that Triton loads. Any other file left in the directory is not damage.
        loaded = [n for n in files if n.endswith((".so", ".autotune.json")) and not n.startswith(".")]
        if group:
            children = contents.children_of(files[group].data) or ()
            loaded = [group, *(child for child in children if child in files)]
        is_known_vendor = contents.backend_of(metadata) in (None, "cuda", "hip")
        if problem := check_structure(files, loaded, is_known_vendor=is_known_vendor):
            return problem
        stated, actual = metadata.get("hash"), _hexadecimal(native_key(entry.key))
        if isinstance(stated, str) and len(stated) == len(actual) == 64 and stated != actual:
            return f"{contents.metadata_name(files)} belongs to another key"
        return None

    def check_untrusted(self, entry: Entry, files: Files) -> str | None:
        for name in filter(contents.is_group, files):
            if (children := contents.children_of(files[name].data)) is None:
                return f"{name!r} is not a group file"
            paths = [*children, *children.values()] if isinstance(children, dict) else children
            if not all(isinstance(path, str) and path in files for path in paths):
                return f"{name!r} names a path outside the entry"
        return super().check_untrusted(entry, files)

    def code(self, entry: Entry, files: Files) -> str | None:
        if entry.kind != KERNEL:
            return None
        # Do not use `entry.producer`, which a hook may have recorded: the code must be the same with or
        # without hooks.
        name = contents.metadata_name(files)
        version = _VERSION.search(files[name].data) if name in files else None
        header = f"// triton {version and version[1].decode()}, {entry.arch}\n"
        if assembly := first_text(["*.ptx", "*.amdgcn"], files):
            return header + _without_debug_information(assembly)
        return header + _LOCATION.sub("", first_text(KERNEL_LAYOUT.source, files))

    def program_facts(self, entry: Entry, files: Files) -> dict[str, Any]:
        if entry.kind != KERNEL:
            return {}
        # Such a kernel's program is in another file, of which only the hooks keep a digest.
        if contents.metadata_in(files).get("ir_override"):
            return {NEEDS_HOOKS: True}
        name = first_file(["*.source"], files)
        return {PROGRAM_ID: name and program_digest(files[name].data.decode(errors="replace"))}

    def instructions(self, entry: Entry, files: Files) -> str | None:
        text = super().instructions(entry, files)
        return text and _ASSEMBLER_VERSION.sub("", text)

    def without_locations(self, name: str, text: str) -> str:
        if name.endswith((".ptx", ".amdgcn")):
            return _without_debug_information(text)
        return (_LLVM_METADATA if name.endswith(".llir") else _LOCATION).sub("", text)

    def may_serve(self, kernel: Entry, tuning: Entry) -> bool:
        """A kernel does not know its sizes, but a tuning's key ends in the dtypes of the tensors."""
        wanted = {_FLOATS[name] for name in re.findall(r"\w+", tuning.signature or "") if name in _FLOATS}
        pointers = set(re.findall(r"\*(\w+)", kernel.signature or "")).intersection(_FLOATS.values())
        # A key may leave out the dtype of a tensor descriptor.
        described = set(re.findall(r"x(b?f\d+)>", kernel.signature or ""))
        return not (wanted and (pointers or described)) or pointers <= wanted <= pointers | described

    def candidates(self, entry: Entry, files: Files) -> list[Candidate]:
        return contents.candidates_in(files) if entry.state == "ok" else []

    def dynamic_shared_bytes(self, entry: Entry, files: Files, symbol: str) -> int | None:
        size = contents.metadata_in(files).get("shared")
        return size if type(size) is int else None

    def import_notes(self, cache: Cache, written: Sequence[Entry], kinds: Collection[str]) -> list[str]:
        reads_tunings = os.environ.get("CACHECTL_MODE") or os.environ.get("TRITON_CACHE_AUTOTUNING") == "1"
        if TUNING not in kinds or reads_tunings:
            return []
        return [
            "Triton ignores stored tunings unless the hooks are on, as after `cachectl env`, "
            "or TRITON_CACHE_AUTOTUNING=1 is set"
        ]


@lru_cache(maxsize=4)  # candidates often share a module
def program_digest(module: str) -> str:
    """Of the module that Triton's front end made, which Triton keeps as `NAME.source`.

    Leaves out what depends on where the source lies: locations, and helpers' names, which hold their module's.
    """
    helpers = {name: f"@{number}" for number, name in enumerate(_HELPER.findall(module))}
    parts = filter(None, _TOKEN.split(f"\n{module}"))
    return fingerprint("".join([helpers.get(part, part) for part in parts]).strip().encode(errors="replace"))


@lru_cache(maxsize=4)
def locations_digest(module: str) -> str:
    """Of the lines and columns in such a module, and of its files' names without their directories."""
    return fingerprint(
        re.sub(r'"[^"\n]*/', '"', "".join(re.findall(r"loc\(.*", module))).encode(errors="replace")
    )


def under_key(key: str, files: Files) -> Files:
    """A kernel's files, with the metadata that Triton would have written under this key."""
    metadata = contents.metadata_in(files) | {"hash": _hexadecimal(native_key(key))}
    return {**files, contents.metadata_name(files): File.of(json.dumps(metadata).encode())}


def _producer_by_key(kind: str, key: str) -> str | None:
    """For an entry whose files name no version."""
    length = len(native_key(key.partition("/")[0]))
    if kind == MODULE:  # Ascend's have an MD5 in every release, so only the spelling counts
        length = {32: 64, 22: 43}.get(length, length)
    return _PRODUCER_BY_KEY_LENGTH.get(length)


def _is_unfinished_compile(folder: Folder) -> bool:
    """Whether these files are only the early stages of a compile, which writes its metadata last.

    Other tools also store files in this cache, and those must not count.
    """
    names = folder.stats
    if folder.strays or not all(name.endswith(contents.STAGE_SUFFIXES) for name in names):
        return False
    if not names or any(UNFINISHED in name for name in folder.scratch):
        return True
    return bool(first_file(KERNEL_LAYOUT.source, names)) and not first_file(["*.json"], names)


def _hexadecimal(key: str) -> str:
    if not _OWN_KEY.fullmatch(key):
        return key
    if len(key) == 52:
        return base64.b32decode(key + "====").hex()
    return base64.urlsafe_b64decode(key + "=").hex()


def _without_debug_information(assembly: str) -> str:
    code = re.split(r"\n\s*\.section\s+\.debug", assembly, maxsplit=1)[0]
    lines = [line.partition("//")[0] for line in code.splitlines()]
    lines = [(_AMD_COMMENT.split(line)[0] if ";" in line[:-1] else line).rstrip() for line in lines]
    return "".join(
        f"{line}\n"
        for line in lines
        if line and not line.lstrip().startswith((".loc\t", ".loc ", ".file", "$L__tmp"))
    )


FORMAT = Triton(SPEC)
