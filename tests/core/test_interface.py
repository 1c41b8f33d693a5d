"""A program that was written against a release keeps working."""

import pytest

from tests.interface import interface
from tests.support import FIXTURES


@pytest.mark.slow
def test_nothing_that_the_first_release_offered_is_gone(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = set((FIXTURES / "interface-0.1.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} >= {"option", "json", "parameter", "plugin", "variable"}
    assert sorted(released - interface(root)) == []
