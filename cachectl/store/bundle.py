"""Reading bundles, which are untrusted input."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cachectl.entry import FAMILY_OF, Entry, File, Files, entry_id, exact_digest
from cachectl.errors import BadInput
from cachectl.filesystem import is_plain_name
from cachectl.formats import FORMATS
from cachectl.grouping import grouped
from cachectl.store import arrow, bundle_schema
from cachectl.store.bundle_schema import CONTENTS
from cachectl.store.parquet_parts import MAGIC
from cachectl.store.state import State
from cachectl.units import format_size

MAX_ENTRIES = 5_000_000
MAX_UNPACKED = 500 * 10**9
MAX_GROUP_UNPACKED = 2 * 10**9  # what is in memory at once

_REPEATING_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}

Wanted = dict[str, list[Entry]]


def by_digest(entries: Sequence[Entry]) -> Wanted:
    return grouped(entries, lambda entry: entry.digest or "")


class Bundle(State):
    def __init__(
        self,
        path: str,
        *,
        name: str | None = None,
        opener: Callable[[], Any] | None = None,
        local: bool = False,
    ) -> None:
        """`opener` gives a pyarrow file where `path` is not on this machine. `local` is for history's own files."""
        self.path, self.name = path, name or path
        self._opener = opener or (lambda: arrow.load().OSFile(os.fsencode(path)))
        self._local = local
        self._entries: list[Entry] | None = None
        self._checked = False

    @contextmanager
    def _open(self) -> Iterator[Any]:
        pa = arrow.load()
        with self._opener() as source:
            try:
                file = arrow.load("parquet").ParquetFile(source, page_checksum_verification=True)
                if not self._checked:
                    self._check_version(file)
                    self._check_limits(file, source)
                    self._checked = True
                yield file
            except (pa.ArrowException, OSError, ValueError, KeyError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                cause = str(error).splitlines()[0][:100] if str(error) else type(error).__name__
                if "magic bytes" in cause or "file size is" in cause:
                    cause = "it is cut short" if source.read_at(4, 0) == MAGIC else "it is not a Parquet file"
                raise self._refusal(f"is not a readable bundle ({cause})") from None

    def _refusal(self, why: str, advice: str = "export or download it again") -> BadInput:
        return BadInput(f"{self.name} {why}; {advice}")

    def _check_version(self, file: Any) -> None:
        stated = (file.metadata.metadata or {}).get(bundle_schema.VERSION_KEY)
        if stated is None:
            raise self._refusal("is a Parquet file, but not a bundle", "make one with `cachectl export`")
        if stated != str(bundle_schema.VERSION).encode():
            version = stated.decode(errors="replace")[:20]
            why = f"has format version {version}, and this release reads up to {bundle_schema.VERSION}"
            raise self._refusal(why, "upgrade cachectl")

    def _check_limits(self, file: Any, source: Any) -> None:
        """Judged from the footer, before anything is unpacked."""
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        if max(file.metadata.num_rows, sum(group.num_rows for group in groups)) > MAX_ENTRIES:
            raise self._refusal(f"holds more than the limit of {MAX_ENTRIES:,} entries", "export it in parts")
        total = 0
        for number, group in enumerate(groups):
            size = sum(_unpacked_size(group.column(i), number, source) for i in range(group.num_columns))
            total += size
            for found, limit in ((size, MAX_GROUP_UNPACKED), (total, MAX_UNPACKED)):
                if found > limit:
                    raise self._refusal(
                        f"unpacks to more than the limit of {format_size(limit)}", "export it in parts"
                    )

    def entries(self) -> list[Entry]:
        if self._entries is None:
            entries: list[Entry] = []
            with self._open() as file:
                local = self._local and CONTENTS not in file.schema_arrow.names
                columns = [field.name for field in bundle_schema.fields_to_read(local)]
                for group in range(file.num_row_groups):
                    table = file.read_row_group(group, columns, use_threads=False)
                    entries += bundle_schema.to_entries(table, self.path, local)
            for entry in () if self._local else entries:
                self._check_place(entry)
            self._entries = entries
        return self._entries

    def _check_place(self, entry: Entry) -> None:
        if entry.kind not in FAMILY_OF:
            raise self._refusal(f"holds the unknown kind {entry.kind!r}", "upgrade cachectl")
        problem = FORMATS[entry.family].check_key(entry)
        if problem or entry.id != entry_id(entry.kind, entry.key):
            raise self._refusal(
                f"is refused: {entry.key[:120]!r} {problem or 'has the wrong id'}", "do not use it"
            )

    @property
    def has_contents(self) -> bool:
        with self._open() as file:
            return CONTENTS in file.schema_arrow.names

    def digests(self) -> list[str]:
        with self._open() as file:
            # By group, because older pyarrow cannot `read` a file that has none.
            return [digest for group in range(file.num_row_groups) for digest in _digests(file, group)]

    def read(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Files]]:
        if entries and not self.has_contents:
            raise self._refusal(
                "was exported with --no-files, and holds no contents", "export it again without"
            )
        return self.take(by_digest(entries))

    def take(self, wanted: Wanted) -> Iterator[tuple[Entry, Files]]:
        """Yield the contents found here, checked against their checksums, and strike them from `wanted`."""
        if not wanted:
            return
        with self._open() as file:
            for group in range(file.num_row_groups):
                digests = _digests(file, group)
                if wanted.keys().isdisjoint(digests):
                    continue
                contents = file.read_row_group(group, [CONTENTS], use_threads=False)[CONTENTS]
                for row, digest in enumerate(digests):
                    if digest in wanted:
                        files = self._files(wanted[digest][0], contents[row].as_py())
                        yield from ((entry, files) for entry in wanted.pop(digest))

    def _files(self, entry: Entry, stored: Any) -> Files:
        files = {}
        for item in stored or ():
            name, data = (item["name"], item["data"]) if isinstance(item, dict) else (None, None)
            if (
                not (isinstance(name, str) and is_plain_name(name) and isinstance(data, bytes))
                or name in files
            ):
                raise self._refusal(f"is refused: {name!r} is no file name inside an entry", "do not use it")
            if item["mode"] not in (0o644, 0o755):
                raise self._refusal(f"is refused: {name!r} is not a plain file", "do not use it")
            files[name] = File.of(data, item["mode"])
            if files[name].sha256 != item["sha256"]:
                raise self._refusal(f"is damaged: {name} of entry {entry.id[:8]} has the wrong checksum")
        if exact_digest(files) != entry.digest:
            raise self._refusal(f"is damaged: the files of entry {entry.id[:8]} do not match its checksum")
        return files


def _digests(file: Any, group: int) -> list[str]:
    return list(file.read_row_group(group, ["digest"], use_threads=False)["digest"].to_pylist())


def _unpacked_size(chunk: Any, group: int, source: Any) -> int:
    size: int = chunk.total_uncompressed_size + 8 * chunk.num_values
    if chunk.physical_type != "BYTE_ARRAY" or _REPEATING_ENCODINGS.isdisjoint(chunk.encodings):
        return size
    # Another writer's encoding stores a repeated value once, so the footer understates its size.
    worst: int = size * chunk.num_values
    if (
        worst < MAX_GROUP_UNPACKED // 100
        or size > MAX_GROUP_UNPACKED
        or "DELTA_BYTE_ARRAY" in chunk.encodings
    ):
        return worst
    pa, compute, path = arrow.load(), arrow.load("compute"), chunk.path_in_schema
    file = arrow.load("parquet").ParquetFile(source, read_dictionary=[path])
    total = 0
    for values in file.read_row_group(group, [path]).column(0).chunks:
        while not pa.types.is_dictionary(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        total += compute.sum(compute.binary_length(values.dictionary).take(values.indices)).as_py() or 0
    return size + total
