"""Jobs for `cold_start.py`: each times one call on a GPU, after the imports and the inputs are ready.

    python benchmarks/first_calls.py NAME

`gated_delta_rule`, `gla` and `kda` need fla-core, and `mm` FlagGems.
"""

import sys
import time
from functools import partial

import torch

SHAPE = (2, 1024, 4, 128)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def decay(*shape):
    return torch.nn.functional.logsigmoid(random(*shape, dtype=torch.float32))


def queries_keys_values():
    query, key, value = (random(*SHAPE) for _ in range(3))
    return query, torch.nn.functional.normalize(key, dim=-1), value


def gated_delta_rule():
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return partial(
        chunk_gated_delta_rule, *queries_keys_values(), decay(*SHAPE[:3]), random(*SHAPE[:3]).sigmoid()
    )


def gla():
    from fla.ops.gla import chunk_gla

    return partial(chunk_gla, *queries_keys_values(), decay(*SHAPE))


def kda():
    from fla.ops.kda import chunk_kda

    return partial(chunk_kda, *queries_keys_values(), decay(*SHAPE), random(*SHAPE[:3]).sigmoid())


def mm():
    import flag_gems

    return partial(flag_gems.mm, random(4096, 4096), random(4096, 4096))


def untuned():
    """Eight kernels, and no tuning."""
    import triton
    import triton.language as tl

    @triton.jit
    def row_sums(source, sums, WIDTH: tl.constexpr):
        row = tl.program_id(0)
        tl.store(sums + row, tl.sum(tl.exp(tl.load(source + row * WIDTH + tl.arange(0, WIDTH)))))

    source, sums = random(64 << 13, dtype=torch.float32), random(64, dtype=torch.float32)
    return lambda: [row_sums[(64,)](source, sums, 1 << bits) for bits in range(6, 14)]


JOBS = {job.__name__: job for job in (gated_delta_rule, gla, kda, mm, untuned)}

if __name__ == "__main__":
    call = JOBS[sys.argv[1]]()
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    print(f"first call: {time.perf_counter() - started:.3f}")
