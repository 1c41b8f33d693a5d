import pytest


@pytest.mark.parametrize("caller", ["forward", "backward"])
def test_two_workers_need_one_kernel(launch, caller):
    launch("double")
