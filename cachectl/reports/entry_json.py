"""`Entry.to_json` as text, several times faster than encoding the dictionary, for a large `ls --json`."""

from __future__ import annotations

import json
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted

from cachectl.entry import Entry, iso_time, strict_json

_FLAGS = {None: "null", False: "false", True: "true"}
_ABOUT = (
    "name",
    "function",
    "module",
    "qualname",
    "source",
    "arguments",
    "signature",
    "producer",
    "arch",
    "gpu",
)
_encode = json.JSONEncoder(allow_nan=False).encode


def entry_json(e: Entry) -> str:
    origin = (e.module, e.qualname, e.source) if e.facts else (None, None, None)
    about = _about(e.name, e.function, *origin, e.arguments, e.signature, e.producer, e.arch, e.gpu)
    config = "null" if e.config is None else _encode(strict_json(e.config))
    flags = '"contended": null, "validated": null'
    if e.facts:
        flags = f'"contended": {_FLAGS[e.flag("contended")]}, "validated": {_FLAGS[e.flag("validated")]}'
    return (
        f'{{"id": {quoted(e.id)}, "kind": "{e.kind}", "key": {quoted(e.key)}, {about}, "config": {config}, '
        f'"latency_ms": {"null" if e.latency_ms is None else e.latency_ms}, "size": {e.size}, "files": {e.files}, '
        f'"path": {quoted(e.path)}, "created": {_time(e.created)}, "last_used": {_time(e.last_used)}, '
        f'"state": {quoted(e.state)}, "problem": {"null" if e.problem is None else quoted(e.problem)}, {flags}, '
        f'"superseded": {_FLAGS[e.superseded]}, "unknown": {"null" if e.unknown is None else quoted(e.unknown)}}}'
    )


@lru_cache(maxsize=1024)
def _about(*values: str | None) -> str:
    return _encode(dict(zip(_ABOUT, values, strict=True)))[1:-1]


def _time(seconds: float | None) -> str:
    return "null" if seconds is None else f'"{iso_time(seconds)}"'
