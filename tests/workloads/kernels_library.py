"""Kernels in the styles of real libraries. Each step returns all that such a library could act on."""

from functools import cache

import shortcuts
import stub_gpu
import tilelang
import torch
import triton
import triton.language as tl
from kernels_tilelang import CPU, GPU, RELEASE, affine, block_of, inputs

shortcuts.reuse_triton_key()
TARGET = {} if GPU else CPU
TWO = [{"block": 64}, {"block": 128}]


@cache
def make_scale(n, negate):
    """Both branches give a function of the same name and closure."""
    if negate:

        @tilelang.jit(out_idx=[-1], **TARGET)
        def _func(block=64):
            return affine(n, block, -3.0, 0.0)

    else:

        @tilelang.jit(out_idx=[-1], **TARGET)
        def _func(block=64):
            return affine(n, block, 3.0, 0.0)

    return _func


@cache
def make_shift(n, addend):
    @tilelang.jit(out_idx=[-1], **TARGET)
    def _func(block=64):
        return affine(n, block, 1.0, addend)

    return _func


def tune(function, configs, **options):
    if RELEASE < (0, 1, 12):
        return tilelang.autotune(configs=configs, **options)(function)()
    return tilelang.autotune(configs=configs, do_not_specialize=["block"], **options)(function)(block=64)


def seen(kernel, size, tuned=None):
    x = torch.arange(size, dtype=torch.float32, device="cuda" if GPU else "cpu")
    result = {"output": kernel(x)[[1, -1]].tolist(), "block": block_of(kernel.prim_func)}
    return result | ({"config": tuned.config, "latency": tuned.latency} if tuned else {})


def factories(size):
    tuned = [tune(make_scale(size, False), TWO[:1]), tune(make_scale(size, True), TWO[1:])]
    return [seen(kernel, size, kernel) for kernel in tuned]


def rebuilt(size):
    """Keeps only the winning config, and asks for the kernel again. So it does with its default, which lost."""
    function = make_shift(size, 1.0)
    tuned = tune(function, [*TWO, {"block": 256}])
    return [seen(function(tuned.config["block"]), size, tuned), seen(function(block=64), size)]


def fastest_list(size):
    tunings = [tune(make_shift(size, 2.0), [config]) for config in TWO]
    best = min(tunings, key=lambda kernel: kernel.latency)
    return [seen(best, size, best)]


def supplied(size):
    tuned = tune(make_shift(size, 3.0), TWO, supply_prog=inputs)
    return [seen(tuned, size, tuned)]


@triton.jit
def halve(x):
    return x * 0.5


@triton.jit
def square(x):
    return x * x


@cache
def make_pointwise(operation, blocks):
    @triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=["n"])
    @triton.jit
    def kernel(src, dst, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(dst + at, operation(tl.load(src + at, mask=at < n)), mask=at < n)

    return kernel


def products(size):
    """Triton kernels that differ only in their closure. One is also launched with a config that lost."""
    results = []
    for operation, blocks in ((halve, (64, 128)), (square, (128, 256))):
        tuner = make_pointwise(operation, blocks)
        block = stub_gpu.launch(tuner, size, operation.fn)
        latency = tuner.configs_timings[tuner.best_config][0]
        is_own = any(tuner.best_config is config for config in tuner.configs)
        results.append({"output": [is_own, tuner.bench_time >= 0], "block": block, "latency": latency})
    stub_gpu.launch(tuner.fn, size, square.fn, **tuner.configs[-1].all_kwargs())
    return results


def launch(name, size):
    return globals()[name](size)
