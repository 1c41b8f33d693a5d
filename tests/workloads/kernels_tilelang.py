"""Without a GPU the tuned kernels are built for the CPU, where they really run. Only their timing is fake."""

import meter
import stub_torch
import tilelang
import tilelang.language as T
import torch
from tilelang.autotuner import AutoTuner
from tilelang.jit import JITKernel
from tilelang.profiler import Profiler

GPU = meter.options.gpu
CONFIGS = [{"block": block} for block in meter.BLOCKS]
RELEASE = tuple(int(part) for part in tilelang.__version__.partition("+")[0].split(".")[:3])
CPU = {"target": "c", "target_host": "c", "execution_backend": "cython"}
SM90 = {"target": {"kind": "cuda", "arch": "sm_90"} if RELEASE >= (0, 1, 10) else "cuda -arch=sm_90"}


def affine(n, block, factor, addend):
    if GPU:

        @T.prim_func
        def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
            with T.Kernel(n // block, threads=block // 2) as b:
                for i in T.Parallel(block):
                    Y[b * block + i] = X[b * block + i] * factor + addend

    else:

        @T.prim_func
        def main(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
            for b, i in T.grid(n // block, block):
                Y[b * block + i] = X[b * block + i] * factor + addend

    return main.with_attr("block", block)  # how the meter tells the candidates apart


def inputs(params):
    return [torch.ones(int(param.shape[0]), device="cuda" if GPU else "cpu") for param in params]


@tilelang.autotune(configs=CONFIGS)
@tilelang.jit(out_idx=[1], **({} if GPU else CPU))
def double(n, block=64):
    return affine(n, block, 2.0, 0.0)


@tilelang.autotune(configs=CONFIGS, supply_prog=inputs)
@tilelang.jit(out_idx=[1], **({} if GPU else CPU))
def offset(n, block=64):
    return affine(n, block, 1.0, 5.0)


@tilelang.autotune(configs=CONFIGS, skip_check=True)
@tilelang.jit(out_idx=[1], **({} if GPU else CPU))
def unchecked(n, block=64):
    return affine(n, block, 2.0, 0.0)


@tilelang.jit(out_idx=[1], **({} if GPU else SM90))
def increment(n):
    @T.prim_func
    def increment(X: T.Tensor((n,), "float32"), Y: T.Tensor((n,), "float32")):
        with T.Kernel(n // 128, threads=128) as b:
            for i in T.Parallel(128):
                Y[b * 128 + i] = X[b * 128 + i] + 1.0

    return increment


EXPECTED = {
    "double": lambda x: x * 2,
    "offset": lambda x: x + 5,
    "unchecked": lambda x: x * 2,
    "increment": lambda x: x + 1,
}


def launch(name, size):
    kernel = globals()[name](size)
    if GPU or name != "increment":
        x = torch.rand(size, device="cuda" if GPU else "cpu")
        assert torch.equal(kernel(x), EXPECTED[name](x))  # `torch.testing` would import SymPy
    return block_of(kernel.prim_func)


def block_of(func):
    return int(func.attrs["block"]) if "block" in func.attrs else None


def forget():
    for name in EXPECTED:
        outer = globals()[name]
        for layer in (outer, getattr(outer, "jit_impl", None)):
            for cache in ("_tuner_cache", "_call_form_cache", "_kernel_cache"):
                getattr(layer, cache, {}).clear()
    for owner in (AutoTuner, *tilelang.cache._dispatch_map.values()):
        owner._memory_cache.clear()


def _install():
    real_compile, real_bench = JITKernel._compile_and_create_adapter, Profiler.do_bench

    def compile_and_count(self, func, *args, **keywords):
        meter.before_compile(block_of(func))
        adapter = real_compile(self, func, *args, **keywords)
        meter.count_compile()
        return adapter

    def do_bench(self, *args, **keywords):
        time = real_bench(self, *args, **keywords) if GPU else 1.0
        return time * meter.slowdown(block_of(self.adapter.prim_func))

    JITKernel._compile_and_create_adapter, Profiler.do_bench = compile_and_count, do_bench
    if not GPU:
        stub_torch.install()
        Profiler._get_inputs = lambda self, *args, **keywords: inputs(self._get_params(with_output=False))


_install()
