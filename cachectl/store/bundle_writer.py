"""Writing bundles, a row group at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any

from cachectl.entry import Entry, Files
from cachectl.store import arrow, bundle_schema

# zstd finds what similar kernels share only within a page, and within its window of 4 MB at this level.
_LEVEL = 9
_GROUP_BYTES = 16 << 20
_PAGE_BYTES = 2 * _GROUP_BYTES  # so that a group's contents are one page
_GROUP_ROWS = 10_000


def packing_order(entries: Iterable[Entry]) -> list[Entry]:
    """Similar kernels side by side, and each tuning or device binary next to the kernel that repeats it."""

    def likeness(entry: Entry) -> tuple[Any, ...]:
        if not entry.files:
            return (entry.family, 0, entry.key)
        # tilelang's cython libraries are mostly the CUDA runtime, and their size tells which one.
        large = entry.size if entry.family == "tilelang" and entry.size > 900_000 else 0
        return (
            entry.family,
            large,
            entry.name or "",
            entry.signature or "",
            entry.links[-1:],
            entry.size,
            entry.id,
        )

    return sorted(entries, key=likeness)


def write_bundle(sink: Any, contents: Iterable[tuple[Entry, Files]]) -> int:
    """Write entries with their contents to a path or a pyarrow file. Returns how many there were."""
    return _write(
        sink, (_table(group) for group in _groups(contents)), bundle_schema.schema(True, False), _LEVEL
    )


def write_listing(sink: Any, entries: Sequence[Entry], *, local: bool = False) -> int:
    """Write a bundle without contents. The entries must have their digests."""
    schema = bundle_schema.schema(False, local)
    groups = (entries[start : start + _GROUP_ROWS] for start in range(0, len(entries), _GROUP_ROWS))
    tables = (arrow.load().table(bundle_schema.to_columns(group, local), schema=schema) for group in groups)
    return _write(sink, tables, schema, 3)


def _write(sink: Any, tables: Iterable[Any], schema: Any, level: int) -> int:
    options = {
        "compression": "zstd",
        "compression_level": level,
        "data_page_size": _PAGE_BYTES,
        "use_dictionary": False,
        "write_statistics": ["kind", "name"],
        "write_page_checksum": True,
        "store_schema": False,
    }
    rows = 0
    pending: Future[None] | None = None
    # Compression releases the GIL, so one group is written while the next is read.
    with (
        arrow.load("parquet").ParquetWriter(sink, schema, **options) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        for table in tables:
            if pending:
                pending.result()
            try:
                pending = pool.submit(writer.write_table, table)
            except RuntimeError:  # no new threads while the interpreter exits, which is when hooks write
                writer.write_table(table)
            rows += table.num_rows
        if pending:
            pending.result()
        writer.add_key_value_metadata(schema.metadata)
    return rows


def _groups(contents: Iterable[tuple[Entry, Files]]) -> Iterator[list[tuple[Entry, Files]]]:
    group, size = [], 0
    for entry, files in contents:
        group.append((entry, files))
        size += sum(len(file.data) for file in files.values())
        if size >= _GROUP_BYTES or len(group) >= _GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(group: list[tuple[Entry, Files]]) -> Any:
    pa, schema = arrow.load(), bundle_schema.schema(True, False)
    files = [
        (name, file.mode, file.sha256, file.data) for _, each in group for name, file in sorted(each.items())
    ]
    offsets = pa.array(accumulate((len(each) for _, each in group), initial=0), pa.int32())
    file_type = schema.field(bundle_schema.CONTENTS).type.value_type
    fields = [pa.array([file[i] for file in files], field.type) for i, field in enumerate(file_type) if i < 3]
    data = _binary_array([file[3] for file in files])
    contents = pa.ListArray.from_arrays(
        offsets, pa.StructArray.from_arrays([*fields, data], fields=list(file_type))
    )
    columns = bundle_schema.to_columns([entry for entry, _ in group], local=False)
    group.clear()
    return pa.table([*columns, contents], schema=schema)


def _binary_array(values: list[bytes]) -> Any:
    """In one copy, where `pyarrow.array` would grow its buffer again and again."""
    pa = arrow.load()
    offsets = pa.array(accumulate(map(len, values), initial=0), pa.int32()).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), len(values), [None, offsets, pa.py_buffer(b"".join(values))])
