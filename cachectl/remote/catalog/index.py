"""An index: the rows of many manifests in one file, sorted so that a lookup reads a small part of it."""

from __future__ import annotations

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence

from cachectl.bundle.reader import Bundle
from cachectl.errors import BadInput
from cachectl.model.entry import ALIAS, fingerprint
from cachectl.remote.catalog.rows import Row, decode, encode
from cachectl.util.grouping import grouped

_GROUP_ROWS = 1024
_PICKED_PER_GROUP = 40  # for more rows than this, decoding whole groups is quicker
_PREFIX = 8  # hex digits of each id that the footer repeats, so that an absent id costs no request
_SUMMARY, _CHECKSUM = b"cachectl.index", b"cachectl.index.checksum"  # Parquet has no checksum for its footer


class Index:
    def __init__(self, listing: Bundle) -> None:
        text = listing.metadata(_SUMMARY) or b""
        try:
            if listing.metadata(_CHECKSUM) != fingerprint(text).encode():
                raise ValueError
            summary = json.loads(text)
            # By path, when each file that this index replaces was retired.
            self.retires = {str(path): float(at) for path, at in summary["retires"].items()}
            # By name, the unpacked size of each pack, including what is no longer listed.
            self.pack_sizes = {str(name): int(size) for name, size in summary["packs"].items()}
            self._prefixes, self._group_rows = str(summary["ids"]), max(1, int(summary["group_rows"]))
            self._aliases = str(summary.get("aliases", ""))  # for each row, a prefix and a space
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise BadInput(f"{listing.name} is not a readable index (its summary is damaged)") from None
        self._listing = listing
        self._looked_up: dict[str, list[Row]] = {}  # by id

    def rows(self, ids: Collection[str] | None = None) -> list[Row]:
        if ids is None:
            return decode(self._listing)
        unknown = {id for id in ids if id not in self._looked_up}
        found = grouped(self._read(unknown), lambda row: row.entry.id)
        self._looked_up |= {id: found.get(id, []) for id in unknown}
        return [row for id in ids for row in self._looked_up[id]]

    def ids_with_alias(self, alias: str) -> set[str]:
        matches = re.finditer(re.escape(f"{alias[:_PREFIX]} "), self._aliases)
        groups = {match.start() // (_PREFIX + 1) // self._group_rows for match in matches}
        rows = decode(self._listing, groups) if groups else ()
        return {row.entry.id for row in rows if row.entry.fact(ALIAS) == alias}

    def _read(self, ids: Collection[str]) -> list[Row]:
        groups = {position // self._group_rows for id in ids for position in self._positions(id)}
        if len(ids) > _PICKED_PER_GROUP * len(groups) > 0:
            return [row for row in decode(self._listing, groups) if row.entry.id in ids]
        return decode(self._listing, groups, ids) if groups else []

    def _positions(self, id: str) -> range:
        def prefix_at(position: int) -> str:
            return self._prefixes[position * _PREFIX : (position + 1) * _PREFIX]

        positions, prefix = range(len(self._prefixes) // _PREFIX), id[:_PREFIX]
        return range(
            bisect_left(positions, prefix, key=prefix_at), bisect_right(positions, prefix, key=prefix_at)
        )


def encode_index(rows: Sequence[Row], retires: Mapping[str, float], pack_sizes: Mapping[str, int]) -> bytes:
    ordered = sorted(rows, key=lambda row: row.entry.id)
    ids = "".join([row.entry.id[:_PREFIX] for row in ordered])
    aliases = "".join([f"{row.entry.fact(ALIAS) or ''!s:{_PREFIX}.{_PREFIX}} " for row in ordered])
    summary = {
        "retires": retires,
        "packs": pack_sizes,
        "group_rows": _GROUP_ROWS,
        "ids": ids,
        "aliases": aliases,
    }
    text = json.dumps(summary).encode()
    return encode(ordered, _GROUP_ROWS, {_SUMMARY: text, _CHECKSUM: fingerprint(text).encode()})
