import pytest

from tests import workloads
from tests.hooks.support import clone


@pytest.fixture
def empty(tmp_path):
    return tmp_path / "root"


@pytest.fixture(scope="session")
def _triton_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("triton") / "root"
    workloads.run(root, "triton", mode="record")
    return root


@pytest.fixture
def warm(_triton_run, empty):
    """A private root after one recording run of `scale` (128 won) and `fill`."""
    return clone(_triton_run, empty)
