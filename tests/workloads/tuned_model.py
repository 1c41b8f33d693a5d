"""Functions for which Inductor has something to choose. It prints what was timed, and what then ran.

python tuned_model.py [--gpu] [--contrary] [--option NAME=VALUE] FUNCTION...

With `--contrary` the timers rank everything the other way round. The GPU is the stub of `compiled_model.py`,
unless `--gpu` is given.
"""

import argparse
import ast
import gc
import hashlib
import inspect
import json
import os
from contextlib import nullcontext
from types import SimpleNamespace

import compiled_model
import torch
import triton
import triton.language as tl
from compiled_model import StaticLauncher, launched, timed
from torch._dynamo.device_interface import CpuInterface
from torch._dynamo.utils import counters
from torch._inductor import config, select_algorithm
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

BLOCKS = json.loads(os.environ.get("BLOCKS", "[64, 128]"))


@triton.autotune([triton.Config({"BLOCK": block}) for block in BLOCKS], key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)


def pointwise(x):
    return x.sin() + 1


def row_sums(x):
    return x.exp().sum(1)


def trained(x):
    return x.sin().cos()


def own_kernel(x):
    fill[(1,)](x)
    return x


def product(a, b):
    return (a @ b).relu()


def padded(a, b):
    return (a @ b).cos()


SHAPES = {
    pointwise: [(64, 4096)],
    row_sums: [(2048, 4096)],
    trained: [(64, 4096)],
    own_kernel: [(256,)],
    product: [(64, 128), (128, 64)],
    padded: [(64, 63), (63, 64)],
}


def fake_the_timers(is_contrary):
    """Larger blocks, templates, fusions and paddings are faster."""
    # Not at the top: once this is imported, torch 2.11 writes a GPU's code as it would the CPU's.
    from torch._inductor.codegen.cpu_device_op_overrides import CpuDeviceOpOverrides

    def time_config(tuner, launcher, *args, **keywords):
        blocks = launcher.config.kwargs
        if tuner.inductor_meta.get("coordinate_descent_tuning"):  # it must leave the first configs, and end
            return 1 + abs(blocks["XBLOCK"] - (2048 if is_contrary else 256))
        return sum(blocks.values()) ** (1 if is_contrary else -1)

    def time_choice(cls, choice, *args, **keywords):
        tile = choice.info_dict().get("tile_shape")
        return 1 + sum(ast.literal_eval(tile) if tile else [1]) ** (1 if is_contrary else -1) / 1000

    def time_fusion(call, **keywords):
        used = inspect.getclosurevars(call).nonlocals
        if "call" not in used:  # Inductor subtracts the time for copying the arguments
            return 0
        is_fused = used["wrapped_jit_function"].heuristic_type.name == "TEMPLATE"
        return 9 if is_fused and is_contrary else 1

    def time_padding(call, **keywords):
        return 1 if (call.__name__ == "pad_bench_fn") != is_contrary else 2

    def load_kernel(path, name, *args):
        return real_load(path, f"{name} {os.path.basename(os.path.dirname(path))}", *args)

    CachingAutotuner.bench = time_config
    select_algorithm.AlgorithmSelectorCache.benchmark_choice = classmethod(time_choice)
    benchmarker.benchmark, benchmarker.benchmark_gpu = time_fusion, time_padding
    real_load, StaticLauncher._load_kernel = StaticLauncher._load_kernel, load_kernel
    # A user's kernel goes through Triton's own launcher.
    driver = triton.runtime.driver.active
    driver.launcher_cls = lambda source, kernel: lambda *args: launched.append(f"{kernel.name} {kernel.hash}")
    driver.utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
        load_binary=lambda *args: (1, 1, 32, 0, 1024),
        unload_module=compiled_model.nothing,
    )
    # What Inductor does only for a GPU.
    pad_mm.check_device = pad_mm.is_mm_compute_bound = lambda *args: True
    pad_mm.has_triton = pad_mm.has_triton_for_device = pad_mm._pad_pass_measured = lambda *_, **__: True
    CpuInterface.device = lambda device: nullcontext()
    CpuDeviceOpOverrides.device_guard = lambda self, index: "torch._ops.contextlib.nullcontext()"
    CpuDeviceOpOverrides.import_get_raw_stream_as = lambda self, name: "get_raw_stream = lambda _: 0"


def count(owner, name, what, sign=1):
    def counted(*args, **keywords):
        timed[what] += 1
        return real(*args, **keywords) ** sign

    real = getattr(owner, name)
    setattr(
        owner,
        name,
        staticmethod(counted) if hasattr(real, "__self__") and isinstance(owner, type) else counted,
    )


def winners():
    """Of the kernels that are part of a graph."""
    tuners = [
        each for each in gc.get_objects() if type(each) is CachingAutotuner and len(each.launchers) == 1
    ]
    configs = [(each.inductor_meta["kernel_name"], each.launchers[0].config) for each in tuners]
    return {name: each.kwargs | {"warps": each.num_warps} for name, each in configs if name[-1].isdigit()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("functions", nargs="+")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--contrary", action="store_true")
    parser.add_argument("--option", action="append", default=[])
    options = parser.parse_args()
    torch.set_num_threads(1)
    if not options.gpu:
        compiled_model.install_stub_gpu()
        fake_the_timers(options.contrary)
    sign = -1 if options.gpu and options.contrary else 1
    count(CachingAutotuner, "bench", "configs", sign)
    count(select_algorithm.AlgorithmSelectorCache, "benchmark_choice", "choices", sign)
    count(benchmarker, "benchmark", "others")
    count(benchmarker, "benchmark_gpu", "others")
    config.test_configs.max_mm_configs = 3
    for name, value in (option.split("=") for option in options.option):
        setattr(config, name, ast.literal_eval(value))

    ran, results = {}, {}
    for name in options.functions:
        function, device = globals()[name], "cuda" if options.gpu else "cpu"
        torch.manual_seed(0)
        inputs = [
            torch.rand(shape, device=device, requires_grad=function is trained) for shape in SHAPES[function]
        ]
        compiled = torch.compile(function)
        for _ in range(2):  # the first call also launches what it times
            launched.clear()
            result = compiled(*inputs)
            if result.requires_grad:
                result.sum().backward()
        ran[name] = list(launched)
        if options.gpu:
            torch.testing.assert_close(result, function(*inputs), rtol=0.01, atol=0.05)
            results[name] = hashlib.sha256(result.detach().cpu().numpy().tobytes()).hexdigest()
    graphs = counters["inductor"]["fxgraph_cache_miss"]
    work = {"graphs": graphs, "timed": timed, "ran": ran, "winners": winners(), "results": results}
    print(f"MODEL {json.dumps(work)}")


if __name__ == "__main__":
    main()
