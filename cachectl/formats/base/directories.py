"""The format of a cache whose entries are directories or loose files, as its kinds' layouts declare them.

It is complete by itself. A framework subclasses it only for what its layouts cannot say.
A job that only finds its entries never scans or writes, so those modules are imported at their first use.
"""

from __future__ import annotations

import errno
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from cachectl.formats.base import binaries
from cachectl.formats.base.folder import (
    Flaw,
    Folder,
    LinkRules,
    Unexpected,
    Unknown,
    declared_files,
    first_file,
    is_unfinished_write,
    missing,
)
from cachectl.formats.base.format import NO_LAYOUT, Change, ChangeResult, Format, Workspace
from cachectl.formats.base.scan import Scan
from cachectl.formats.base.values import as_text
from cachectl.formats.spec import Framework, Layout
from cachectl.model.cache import Cache
from cachectl.model.entry import Entry, Files, entry_id, fingerprint
from cachectl.util.filesystem import list_directory, parents_of, retrying
from cachectl.util.units import format_size

if TYPE_CHECKING:
    from cachectl.formats.base.memo import Memo

_MAX_ENTRY_BYTES = 2**31  # no bundle can hold a larger entry, so it is never read into memory


class DirectoryFormat(Format):
    owns_hidden_files = True  # if not, they are no part of the entry in whose directory they lie

    def __init__(self, spec: Framework) -> None:
        super().__init__(spec)
        # The symbolic links that the last scan of each cache found. They must keep working when the entry
        # that they point into is removed.
        self._links: dict[str, list[str]] = {}

    # What a subclass may add to the layouts.

    def classify(self, key: str, folder: Folder) -> str | None:
        """The kind of entry that these files make up, if any. Of several, it is the one with most files there."""
        layouts = self.kinds_at(key)
        kind = next(iter(layouts))
        if len(layouts) > 1:
            kind = max(layouts, key=lambda kind: len(declared_files(layouts[kind], folder.stats)))
        wanted = (layouts[kind].loose_files(key) or ())[:1] or layouts[kind].files
        return kind if (first_file(wanted, folder.stats) if wanted else folder.stats) else None

    def describe(self, kind: str, key: str, folder: Folder, fields: dict[str, Any]) -> None:
        """Fill in `Entry` fields, then raise `Flaw` if something is wrong, or `Unknown`.

        The name and the producer are there already, if the key holds them.
        """
        layout = self.kinds_at(key)[kind]
        source, binary = first_file(layout.source, folder.stats), first_file(layout.binary, folder.stats)
        if marked := source or binary or _anchor(layout, folder.stats):
            fields["mark"] = fingerprint(folder.read(marked))
        if source and layout.signature:
            found = re.search(layout.signature, folder.read(source).decode(errors="replace"), re.DOTALL)
            fields["signature"] = found and " ".join(found[1].split())
        if binary:
            fields["arch"] = binaries.architecture(folder.read(binary))
            if "name" not in fields and (code := binaries.machine_code(folder.read(binary))):
                fields["name"] = code.symbol or None
        require_files(layout, folder)
        for name in (source, binary):
            if name and not folder.stats[name].st_size:
                raise Flaw(f"{name} is empty")

    def is_known_layout(self, kind: str, key: str, folder: Folder) -> bool:
        """Whether we know these files and the release that wrote them, so that `Unexpected` means damage."""
        declared = declared_files(self.kinds_at(key)[kind], folder.stats)
        return all(name in declared or name[0] == "." for name in folder.stats)

    def examine_other(self, cache: Cache, key: str, folder: Folder, scan: Scan) -> None:
        """Record in `scan` a directory that lies at a key, but is not an entry."""
        if folder.stats or folder.strays:
            raise Unknown("holds files that cachectl does not know")
        scan.leftovers.append(folder.path)

    def examine_non_key(self, cache: Cache, relative: str, scan: Scan) -> None:
        """Record in `scan` a path that no layout accounts for."""
        scan.add_other(os.path.join(cache.path, relative))

    def require_portable(self, kind: str, folder: Folder) -> None:
        """Raise `Unknown` if files in an unknown layout may contain paths that cachectl cannot rewrite."""

    def portable(self, entry: Entry, files: Files) -> tuple[Entry, Files]:
        """Without all that depends on the cache's location."""
        return entry, files

    def localised(self, entry: Entry, files: Files, path: str) -> Files:
        """The reverse of `portable`, for an entry that will be written to `path`."""
        return files

    # Listing.

    def scan(self, cache: Cache, memo: Memo) -> Scan:
        from cachectl.formats.base.scanning import Scanner

        scan = Scanner(self, cache, self.look_at, self.examine_non_key).scan(memo)
        self._links[cache.path] = scan.links
        return scan

    def keys(self, cache: Cache, prefix: str = "") -> Iterator[str]:
        """The existing relative paths that have the form of an entry's key."""
        for child in list_directory(os.path.join(cache.path, prefix)):
            if self.kinds_at(key := prefix + child.name):
                yield key
            elif self.is_container(key):
                yield from self.keys(cache, f"{key}/")

    def ids(self, cache: Cache) -> Iterator[str]:
        return (entry_id(kind, key) for key in self.keys(cache) for kind in self.kinds_at(key))

    def recognises(self, path: str) -> bool:
        cache = Cache(self.family, path, path, is_input=True)
        return any(self.find(cache, key) for key in self.keys(cache))

    def is_unlisted(self, cache: Cache, key: str) -> bool:
        scan = self.look_at(cache, key)
        return bool(scan.entries or scan.unlisted or scan.unreadable)

    # One entry.

    def find(self, cache: Cache, key: str) -> Entry | None:
        return next((entry for entry in self.look_at(cache, key).entries if entry.key == key), None)

    def look_at(self, cache: Cache, key: str) -> Scan:
        """All that lies at one key."""
        path, scan = f"{cache.path}/{key}", Scan()
        fields: dict[str, Any] = {}

        def look() -> None:
            fields.clear()
            with self._open(cache, key) as folder:
                if kind := self.classify(key, folder):
                    self._describe_and_check(kind, key, folder, fields)
                    scan.entries.append(self._entry(kind, key, path, folder, fields))
                    _note_extras(folder, scan)
                elif folder.is_link or folder.refused_links:
                    raise Unknown("is or holds a symbolic link that is not followed")
                elif folder.is_whole_directory:
                    self.examine_other(cache, key, folder, scan)
                elif folder.strays:
                    raise Unknown("is not a file")

        try:
            if self.kinds_at(key):
                retrying(look, path)
        except Unknown as reason:
            scan.leave_alone(path, str(reason))
        except FileNotFoundError:
            pass
        except NotADirectoryError:
            scan.unknown.append(path)
        except OSError as error:
            scan.unreadable[path] = cause = error.strerror or str(error)
            fields.update(unknown=f"cannot be read: {cause}", is_unreadable=True)
            # The file names alone may still identify the entry.
            with suppress(OSError, Unknown), self._open(cache, key) as folder:
                if kind := self.classify(key, folder):
                    scan.entries.append(self._entry(kind, key, path, folder, fields))
        return scan

    def _open(self, cache: Cache, key: str) -> Folder:
        """Open an entry's folder. Raises `Unknown` if the framework could load files that it leaves out."""
        layout = next(iter(self.kinds_at(key).values()), NO_LAYOUT)
        path, loose = f"{cache.path}/{key}", layout.loose_files(key)
        rules = LinkRules(cache, self.kinds_at)
        folder = Folder(os.path.dirname(path) if loose else path, loose, rules, layout.has_subdirectories)
        for name in [] if self.owns_hidden_files else [name for name in folder.stats if name[0] == "."]:
            folder.strays.append(name)
            del folder.stats[name]
        # In an input directory, `_describe_and_check` marks the entry as unsafe instead. Nothing is ever
        # removed from there, so an incomplete list of files does no harm.
        if folder.refused_links and not cache.is_input:
            folder.unknown = f"holds {folder.refused_links[0]}, a symbolic link that is not followed"
        if folder.unknown:
            with folder:
                raise Unknown(folder.unknown)
        return folder

    def _describe_and_check(self, kind: str, key: str, folder: Folder, fields: dict[str, Any]) -> None:
        """Describe an entry. It is marked as damaged only if that is certain, and otherwise as unknown."""
        named = self.kinds_at(key)[kind].named_parts(key)
        if name := named.get("name"):
            fields["name"] = name
        if version := named.get("version"):
            fields["producer"] = sys.intern(f"{self.family} {version}")
        try:
            self.describe(kind, key, folder, fields)
        except Unknown as reason:
            fields["unknown"] = as_text(str(reason))
        except Flaw as flaw:
            folder.require_in_place()
            if isinstance(flaw, Unexpected) and not self.is_known_layout(kind, key, folder):
                fields["unknown"] = as_text(f"is in a layout that cachectl does not know ({flaw.problem})")
            else:
                fields.update(state=flaw.state, problem=as_text(flaw.problem))
        if folder.refused_links:
            problem = f"unsafe: {folder.refused_links[0]!r} is a symbolic link that leads out of the cache"
            fields.update(state="damaged", problem=problem, unknown=None, is_unsafe=True)
        elif folder.is_link and fields.keys() & {"unknown", "problem"}:  # it could be any private directory
            raise Unknown("is a symbolic link to something that is no whole entry")
        elif "unknown" in fields:
            self.require_portable(kind, folder)

    def _entry(self, kind: str, key: str, path: str, folder: Folder, fields: dict[str, Any]) -> Entry:
        stats, touched = folder.stats, self.kinds_at(key)[kind].touched_on_hit
        size, created = 0, None
        for name, status in stats.items():
            size += status.st_size
            if name != touched and (created is None or status.st_mtime > created):
                created = status.st_mtime
        return Entry(
            entry_id(kind, key), kind, key, path, size=size, files=len(stats), created=created, **fields
        )

    # Contents.

    def read(self, cache: Cache, entries: Sequence[Entry], notes: list[str]) -> Iterator[tuple[Entry, Files]]:
        for entry in entries:
            try:
                if found := retrying(partial(self._read, cache, entry), entry.path):
                    yield found
            except (FileNotFoundError, NotADirectoryError):
                continue
            except Unknown as reason:
                notes.append(f"cannot read {entry.path}: it {reason}")
            except OSError as error:
                notes.append(f"cannot read {entry.path}: {error.strerror}")

    def _read(self, cache: Cache, listed: Entry) -> tuple[Entry, Files] | None:
        if self.check_key(listed):
            return None
        with self._open(cache, listed.key) as folder:
            # `audit` reports empty directories as entries.
            still_empty = not listed.files and not folder.stats
            if not (still_empty or self.classify(listed.key, folder) == listed.kind):
                return None
            fields: dict[str, Any] = {"stamp": folder.stamp()}
            self._describe_and_check(listed.kind, listed.key, folder, fields)
            entry = self._entry(listed.kind, listed.key, listed.path, folder, fields)
            if entry.size > _MAX_ENTRY_BYTES:
                raise OSError(errno.EFBIG, f"its {format_size(entry.size)} are over the limit of 2 GB")
            return self.portable(entry, folder.contents())

    def read_as_listed(self, cache: Cache, listed: Entry) -> tuple[Entry, Files] | None:
        """Like `read`, but nothing is described again, so the files may not be what the entry says.

        None if anything is unusual, which `read` then explains.
        """
        with suppress(OSError, Unknown, Flaw), self._open(cache, listed.key) as folder:
            size = sum([status.st_size for status in folder.stats.values()])
            if size == listed.size <= _MAX_ENTRY_BYTES and not (folder.is_link or folder.refused_links):
                self.require_portable(listed.kind, folder)
                return self.portable(listed._replace(stamp=folder.stamp()), folder.contents())
        return None

    def stamp(self, entry: Entry) -> str | None:
        # A stamp reveals no file contents, so the link rules for the user's own caches are safe here.
        cache = Cache(self.family, entry.path.removesuffix(f"/{entry.key}"), "--root")
        open_entry = partial(self._open, cache, entry.key)
        with suppress(OSError, Unknown), retrying(open_entry, entry.path) as folder:
            return folder.stamp()
        return None

    def publication(self, entry: Entry, files: Files, path: str) -> str | None:
        return written_at(path, _anchor(self.layout_of(entry), files))

    # Untrusted entries.

    def check_key(self, entry: Entry) -> str | None:
        return None if entry.kind in self.kinds_at(entry.key) else f"is no place for a {entry.kind}"

    def check_untrusted(self, entry: Entry, files: Files) -> str | None:
        loose = self.layout_of(entry).loose_files(entry.key)
        if not files or (loose and not (loose[0] in files and set(files) <= set(loose))):
            return "does not hold the files that its key names"
        if not files.keys().isdisjoint(parent for name in files for parent in parents_of(name)):
            return "holds a file and a directory under one name"
        return None

    # Writing.

    def stage(self, cache: Cache, entry: Entry, files: Files, workspace: Workspace) -> Any:
        from cachectl.formats.base import publishing

        files = self.localised(entry, files, os.path.join(cache.path, entry.key))
        staged = publishing.stage(files, workspace)
        # Backdate it, or it would look as if a compiler were still writing to it.
        if self.layout_of(entry).is_filled_in_place:
            os.utime(staged, (entry.created or 0, entry.created or 0))
        return staged

    def commit(self, cache: Cache, changes: Sequence[Change], workspace: Workspace) -> Iterator[ChangeResult]:
        from cachectl.formats.base.publishing import Publisher

        links = self._links.get(cache.path, [])
        return Publisher(self, cache, links, self.look_at, self._open).commit(changes)


def require_files(layout: Layout, folder: Folder) -> None:
    for names in layout.required:
        if not first_file(names, folder.stats):
            raise missing(" or ".join(names[:3]), Unexpected)


def written_at(path: str, name: str) -> str | None:
    """The time of a file of the entry at `path`."""
    with suppress(OSError):
        return str(os.stat(path if path.endswith(f"/{name}") else f"{path}/{name}").st_mtime_ns)
    return None


def _anchor(layout: Layout, names: Collection[str]) -> str:
    untouched = (name for name in names if name != layout.touched_on_hit)
    return first_file(layout.anchor, names) or min(untouched, default="")


def _note_extras(folder: Folder, scan: Scan) -> None:
    if folder.is_link:  # the target of a link is never changed
        scan.links.append(folder.path)
    elif folder.scratch or folder.strays or folder.targets:
        scan.leftovers += [f"{folder.path}/{name}" for name in filter(is_unfinished_write, folder.scratch)]
        scan.strays += [f"{folder.path}/{name}" for name in folder.strays]
        scan.links += [f"{folder.path}/{name}" for name in folder.targets]
