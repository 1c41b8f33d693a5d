import pytest


@pytest.mark.parametrize("step", ["scale:1024", "scale:2048"])
def test_two_shapes_share_their_candidates(launch, step):
    launch(step)
