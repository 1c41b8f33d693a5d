import os
from contextlib import closing

import pytest

from cachectl.sources import http
from tests.fleet.servers import TOKEN, GitHub, GitLab, Server, Storage

_NOBODY_LISTENS = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def loopback_only(private_home, monkeypatch):
    """Whatever a test forgets to set, it has no real token and reaches no real service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GH_", "GITLAB_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("GITHUB_API_URL", "CI_API_V4_URL", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, _NOBODY_LISTENS)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses between retries, recorded in place of being slept."""
    recorded = []
    monkeypatch.setattr(http, "sleep", recorded.append)
    return recorded


@pytest.fixture
def web():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def storage():
    with closing(Storage()) as server:
        yield server


@pytest.fixture
def github(loopback_only, storage, monkeypatch):
    with closing(GitHub(storage)) as server:
        monkeypatch.setenv("GITHUB_API_URL", server.api)
        monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
        yield server


@pytest.fixture
def gitlab(loopback_only, storage, monkeypatch):
    with closing(GitLab(storage)) as server:
        monkeypatch.setenv("CI_API_V4_URL", server.api)
        monkeypatch.setenv("GITLAB_TOKEN", TOKEN)
        yield server
