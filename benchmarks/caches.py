"""Large caches for the benchmarks: the fixtures' real entries, copied under new keys."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from cachectl import Entry, Store

FIXTURES = Path(__file__).parent.parent / "fixtures" / "caches"
NAMES = 500  # Triton kernels get this many different names, so that one name is a small part of the cache


def real_caches(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for archive in FIXTURES.glob("*.tar.xz"):
        subprocess.run(["tar", "-xf", archive, "-C", directory], check=True)
    return directory


class Builder:
    """Of every 20 entries, 16 are Triton's and 4 tilelang's: a Triton tuning leaves a kernel per candidate."""

    def __init__(self, real: Path) -> None:
        entries = sorted(Store(real / "gpu").ls(), key=lambda entry: entry.key)
        shares = {
            "triton-kernel": 15,
            "triton-autotune": 1,
            "tilelang-kernel": 2,
            "tilelang-binary": 1,
            "tilelang-autotune": 1,
        }
        pools = {kind: [_load(entry) for entry in entries if entry.kind == kind] for kind in shares}
        self._pattern = [pools[kind] for kind, share in shares.items() for _ in range(share)]

    def add(self, root: Path, numbers: range) -> list[Path]:
        added, root = [], root.absolute()
        for number in numbers:
            pool = self._pattern[number % len(self._pattern)]
            entry, files = pool[number // len(self._pattern) % len(pool)]
            digest = hashlib.sha256(str(number).encode()).digest()
            if entry.family == "tilelang":
                directory = root / "tilelang" / os.path.dirname(entry.key) / digest.hex()
            else:
                directory = root / "triton" / base64.b32encode(digest).decode().rstrip("=")
                files = _as_triton_wrote_it(files, directory, f"kernel_{number // 20 % NAMES}", digest.hex())
            directory.mkdir(parents=True)
            for name, data in files.items():
                (directory / name).write_bytes(data)
            added.append(directory)
        return added


def _load(entry: Entry) -> tuple[Entry, dict[str, bytes]]:
    return entry, {file.name: file.read_bytes() for file in Path(entry.path).iterdir()}


def _as_triton_wrote_it(files: dict[str, bytes], directory: Path, name: str, key: str) -> dict[str, bytes]:
    # A line of its own keeps history from storing 100,000 copies as one.
    files = {
        old.replace("vector_add", name): data + (f"// {key}\n".encode() if old.endswith(".ptx") else b"")
        for old, data in files.items()
    }
    if f"{name}.json" in files:
        files[f"{name}.json"] = json.dumps(
            json.loads(files[f"{name}.json"]) | {"name": name, "hash": key}
        ).encode()
        children = {child: str(directory / child) for child in files if not child.startswith("__grp__")}
        files[f"__grp__{name}.json"] = json.dumps({"child_paths": children}).encode()
    return files


def add_timings(root: Path, real: Path, rows: int) -> None:
    """The real matrix multiplication's winner and its 162 candidates, for ever more shapes and kernel names."""
    (source,) = (real / "gpu").glob("flaggems/config_cache/*.db")
    target = root / "flaggems/config_cache" / source.name
    target.parent.mkdir(parents=True)
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new, new:
        tables = old.execute(
            "SELECT name, sql FROM sqlite_master WHERE name LIKE 'mm_%' AND sql NOT NULL"
        ).fetchall()
        real_rows = {
            name: old.execute(f'SELECT * FROM "{name}" WHERE key_0 = 512').fetchall() for name, _ in tables
        }
        shapes = -(-rows // max(map(len, real_rows.values())) // 50)
        for kernel, (name, ddl) in itertools.product(range(50), tables):
            renamed = name.replace("mm_", f"mm{kernel}_", 1)
            new.execute(ddl.replace(name, renamed))
            values = [(shape, *row[1:]) for shape in range(shapes) for row in real_rows[name]]
            new.executemany(f'INSERT INTO "{renamed}" VALUES ({", ".join("?" * len(values[0]))})', values)
