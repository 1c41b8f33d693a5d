"""Recorded configs: `<op>.json` holds `{kernel id: {key: config}}`. A record is `[kernel id, key, config]`."""

from __future__ import annotations

import ast
import json
from typing import Any

from cachectl.formats.base import as_text, flat_config, join_values, parse_json
from cachectl.formats.records import RecordFormat
from cachectl.formats.shared_files import Foreign, Unreadable


class Recorded(RecordFormat):
    family = "recorded"
    suffix = ".json"
    file_kind = "recorded-config"

    def parse(self, text: str) -> list[Any]:
        return [[kernel, *item] for kernel, configs in _document(text).items() for item in configs.items()]

    def key_of(self, record: Any) -> str:
        return f"{record[0]}/{record[1]}"

    def describe(self, record: Any) -> dict[str, Any]:
        kernel, key, config = record
        fields: dict[str, Any] = {"name": as_text(kernel.rpartition("::")[2]), "signature": _signature(key)}
        if not isinstance(config, dict) or not isinstance(config.get("kwargs", {}), dict):
            return fields | {"problem": f"the config of {fields['name']} is not an object with kwargs"}
        return fields | {"config": flat_config(config)}

    def rewrite(self, text: str, updates: dict[str, Any]) -> str:
        document = _document(text) if text else {}
        for kernel, configs in list(document.items()):
            for key in [key for key in configs if updates.get(self.key_of([kernel, key]), True) is None]:
                del configs[key]
                if not configs:
                    del document[kernel]
        for kernel, key, config in filter(None, updates.values()):
            document.setdefault(kernel, {})[key] = config
        return json.dumps(document, indent=2) + "\n" if document else ""


def _document(text: str) -> dict[str, dict[str, Any]]:
    try:
        document = parse_json(text)
    except ValueError as error:
        # Another tool's broken JSON is none of our business.
        if "::" not in text and len(text.strip("\0 \n")) > 64:
            raise Foreign from None
        raise Unreadable(f"is not valid JSON: {error}" if text.strip() else "is empty") from None
    if not isinstance(document, dict) or (document and not any("::" in kernel for kernel in document)):
        raise Foreign
    for kernel, configs in document.items():
        if not isinstance(configs, dict):
            raise Unreadable(f"has no object of configs under {kernel!r}")
    return document


def _signature(key: str) -> str | None:
    """A key is the JSON list of each value's `repr`."""
    try:
        values = parse_json(key)
    except ValueError:
        return as_text(key)
    return join_values(map(_literal, values)) if isinstance(values, list) else as_text(key)


def _literal(text: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
