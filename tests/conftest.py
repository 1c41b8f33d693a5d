import os

import pytest

_OUR_VARIABLES = ("CACHECTL_", "TILELANG_", "TRITON_", "FLAGGEMS_", "TILEOPS_", "XDG_", "GITHUB_", "CI_")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test can reach the user's own caches, store or CI tokens."""
    home = tmp_path_factory.mktemp("home")
    for name in [name for name in os.environ if name.startswith(_OUR_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    return home
