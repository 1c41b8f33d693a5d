"""A FlagGems kernel whose winners are kept by bucket and its timings by exact size, as from 5.3.4.

That release is not on PyPI. With an older one, `_key_timings_exactly` gives the tuner the same tables.
"""

from contextlib import contextmanager

import kernels_flaggems  # noqa: F401  it prepares the stub GPU
import stub_gpu
import triton
import triton.language as tl
from flag_gems.utils import libtuner
from flag_gems.utils.libentry import libcache

launches = []


@libtuner(stub_gpu.configs(pre_hook=lambda arguments: launches.append(1)), key=["n"], strategy=["log"])
@triton.jit
def bucketed(src, dst, n, BLOCK: tl.constexpr):
    tl.store(dst, 1.0)


class _NoWinners(dict):
    def __init__(self, table):
        self.model, self.table_name = table.model, table.table_name

    def __contains__(self, key):
        return False


def _key_timings_exactly(tuner):
    get_benchmark, size = libcache.get_benchmark, {}

    def get_benchmark_key(arguments):
        size["n"] = arguments["n"]
        return (arguments["n"], "torch.float32", "torch.float32", "triton_do_bench", 25, 100)

    @contextmanager
    def use_run_mode(mode):
        winners, tuner.cache, tuner._run_mode = tuner.cache, _NoWinners(tuner.cache), mode
        yield
        tuner.cache, tuner._run_mode = winners, "normal"

    libcache.get_benchmark = lambda table, key: get_benchmark(table, get_benchmark_key(size))
    tuner.benchmark_table_name += "_v2"
    tuner.get_benchmark_key, tuner.use_run_mode = get_benchmark_key, use_run_mode


if not hasattr(bucketed, "get_benchmark_key"):
    _key_timings_exactly(bucketed)
