"""Taking apart the text of an entry's arguments or signature, without evaluating it."""

from __future__ import annotations

import re

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\[\](){},]""")
_NAMED = re.compile(r"([\w.]+)=(.*)", re.DOTALL)


def split_arguments(text: str) -> list[str]:
    """Split at the commas outside brackets and quotes: `float16[64, 256], n=4` has two parts."""
    parts, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth == 0:
            parts.append(text[start : token.start()])
            start = token.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def named_arguments(text: str | None) -> dict[str, str]:
    """The text of each value that was passed by name."""
    matches = map(_NAMED.fullmatch, split_arguments(text or ""))
    return {match[1]: match[2] for match in matches if match}
