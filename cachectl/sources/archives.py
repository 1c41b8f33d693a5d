"""Unpacking zip and tar files from elsewhere. Only plain files and directories come out, and only inside."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from cachectl.errors import BadInput
from cachectl.store import arrow
from cachectl.store.bundle import MAX_UNPACKED
from cachectl.units import format_size

MAX_MEMBERS = 10_000_000
_MAX_TRAILER = 1 << 24
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"BZh": bz2.open,
    b"\x28\xb5\x2f\xfd": lambda file: arrow.load().CompressedInputStream(file, "zstd"),
}


def is_archive(start: bytes) -> bool:
    """Told from a file's first 512 bytes."""
    return start.startswith((*_ZIP, *_DECOMPRESSORS)) or start[257:262] == b"ustar"


class Unpacker:
    """One for each source, so that archives inside archives share the limits."""

    def __init__(self) -> None:
        self._size = self._members = 0

    def unpack(self, path: str, name: str, directory: str) -> None:
        self._name, self._directory = name, directory
        self._room = self._size + shutil.disk_usage(directory).free
        with open(path, "rb") as file:
            start = file.read(8)
            file.seek(0)
            try:
                if start.startswith(_ZIP):
                    self._unzip(file)
                else:
                    opener = next((o for magic, o in _DECOMPRESSORS.items() if start.startswith(magic)), None)
                    self._untar(_Counting(opener(file) if opener else file))
            except (FileExistsError, NotADirectoryError, IsADirectoryError):
                raise self._refusal("holds a file and a directory under one name") from None
            except (
                zipfile.BadZipFile,
                tarfile.TarError,
                zlib.error,
                lzma.LZMAError,
                EOFError,
                OSError,
            ) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise BadInput(f"{name} is cut short or damaged ({error}); download it again") from None
            except (RuntimeError, ValueError) as error:  # encrypted, or an unknown compression
                raise BadInput(f"{name} cannot be unpacked ({error})") from None

    def _refusal(self, why: str) -> BadInput:
        return BadInput(f"refusing {self._name}: it {why}; nothing was changed")

    def _admit(self, member: str, size: int, is_plain: bool) -> None:
        if member.startswith("/") or ".." in member.replace("\\", "/").split("/") or "\0" in member:
            raise self._refusal(f"holds {member[:100]!r}, a path that leaves it")
        if not is_plain:
            raise self._refusal(f"holds {member[:100]!r}, a symbolic link or other special file")
        self._size += size
        self._members += 1
        if self._members > MAX_MEMBERS:
            raise self._refusal(f"holds more than the limit of {MAX_MEMBERS:,} files")
        if self._size > MAX_UNPACKED:
            raise self._refusal(f"unpacks to more than the limit of {format_size(MAX_UNPACKED)}")
        if self._size > self._room:
            raise self._refusal(
                f"unpacks to more than is free in {os.path.dirname(self._directory)} (TMPDIR)"
            )

    def _unzip(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                is_plain = stat.S_IFMT(info.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
                self._admit(info.filename, info.file_size, is_plain)
            for info in archive.infolist():
                if not info.is_dir():
                    with archive.open(info) as source:
                        modified = time.mktime((*info.date_time, 0, 0, -1))
                        self._write(info.filename, source, info.external_attr >> 16, modified)

    def _untar(self, stream: Any) -> None:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it keeps them all in memory
                self._admit(info.name, info.size, info.isfile() or info.isdir())
                if source := archive.extractfile(info):
                    self._write(info.name, source, info.mode, info.mtime)
            stream.read(_MAX_TRAILER)  # a compressed stream's checksum comes last
            if stream.position < archive.offset + tarfile.BLOCKSIZE:
                raise EOFError("its end is missing")

    def _write(self, member: str, source: IO[bytes], mode: int, modified: float) -> None:
        path = os.path.join(self._directory, member)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as target:
            shutil.copyfileobj(source, target)
        os.chmod(path, 0o755 if mode & 0o100 else 0o644)
        with suppress(OverflowError):
            os.utime(path, (modified, modified))


class _Counting:
    def __init__(self, stream: Any) -> None:
        self._stream, self.position = stream, 0

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self.position += len(data)
        return data
