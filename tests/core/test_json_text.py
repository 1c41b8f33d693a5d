"""The limits on JSON that `docs/safety.md` states."""

import io

import pytest

from cachectl import json_text
from cachectl.json_text import MAX_DEPTH, OverLimit, lines_of, parse_json


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}"), ('[1,"b",', ",{}]")])
def test_nesting_is_read_up_to_the_limit(opening, closing):
    assert parse_json(opening * MAX_DEPTH + "1" + closing * MAX_DEPTH)
    for depth in (MAX_DEPTH + 1, 900, 100_000):
        with pytest.raises(OverLimit, match="nested deeper than the limit of 100 levels"):
            parse_json(opening * depth + "1" + closing * depth)


def test_brackets_in_text_are_not_nesting():
    assert parse_json('"' + "[" * 900 + '"') == "[" * 900


def test_a_large_document_is_refused_unread(monkeypatch):
    monkeypatch.setattr(json_text, "MAX_BYTES", 10**6)
    with pytest.raises(OverLimit, match="larger than the limit of 1 MB"):
        parse_json(bytes(10**6 + 1))


def test_a_long_run_of_zeros_in_a_log_is_passed_over(monkeypatch):
    monkeypatch.setattr(json_text, "MAX_LINE_BYTES", 10)
    assert list(lines_of(io.BytesIO(b"1\n" + bytes(100) + b"\n2\n"))) == [b"1\n", b"\n", b"2\n"]
