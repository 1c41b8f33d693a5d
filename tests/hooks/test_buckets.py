"""FlagGems from 5.3.4, which keys a winner by bucket and its timings by the exact arguments."""

import pytest

from cachectl import Selector, Store
from tests.hooks.support import PRELUDE, block, printed, report, said, script

pytestmark = pytest.mark.frameworks

BUCKETS = (
    PRELUDE
    + """
import kernels_buckets, stub_gpu
launch = lambda size: stub_gpu.launch(kernels_buckets.bucketed, size, None)
"""
)


def test_timings_follow_their_winner_through_use_and_validation(empty):
    script(empty, "launch(1008)", BUCKETS, mode="track")
    rows = Store(empty).ls(Selector(kind=["flaggems"], used_by="last"))
    assert sorted((row.kind, row.signature[:4], row.gpu, row.latency_ms) for row in rows) == [
        ("flaggems-config", "1024", "Stub GPU", 1.0),
        ("flaggems-timings", "1008", "Stub GPU", 1.0),
    ]
    code = """
        meter.options.fastest, meter.options.latency = 256, 0.5
        won = [launch(992)]  # another size of the same bucket
        meter.timed.clear()
        with kernels_buckets.bucketed.use_run_mode("force_policy"):
            kernels_buckets.launches.clear()
            won.append(launch(1008))
            once = len(kernels_buckets.launches)
            won.append(launch(2048))
        print(json.dumps([won, once, sum(meter.timed.values())]))
    """
    done = script(empty, code, BUCKETS, mode="validate")
    assert printed(done) == [[256] * 3, 1, 3] and len(said(done)) == 1 and "corrected" in said(done)[0]
    rows = Store(empty).ls(Selector(kind=["flaggems"]))
    assert [(block(row), row.latency_ms, row.gpu) for row in rows] == [(256, 0.5, "Stub GPU")] * 3
    assert rows == Store(empty).ls(Selector(kind=["flaggems"], used_by="last"))
    assert [miss["reason"] for miss in report(empty)["misses"]] == ["not cacheable"]
