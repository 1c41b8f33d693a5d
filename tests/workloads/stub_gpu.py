"""A GPU for Triton and FlagGems that launches nothing, and the counters for it and for a real one."""

from types import SimpleNamespace

import meter
import triton
import triton.runtime.build
import triton.testing
from stub_torch import SM_COUNT, install_nvidia_smi, properties
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

_LAUNCHER = """
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "__triton_launcher", NULL, -1, NULL};
PyMODINIT_FUNC PyInit___triton_launcher(void) { return PyModule_Create(&module); }
"""
_last = SimpleNamespace(block=None)


class Float32:
    def __repr__(self):
        return "torch.float32"


class Tensor:
    """All that Triton asks of a tensor. Importing torch would take longer than the whole workload."""

    dtype = Float32()

    def data_ptr(self):
        return 1 << 20


class Driver:
    def __init__(self):
        self.utils = self

    def get_device_properties(self, device):
        return {"max_shared_mem": 227 * 1024, "multiprocessor_count": SM_COUNT, "warpSize": 32}

    def load_binary(self, *args):
        return object(), object(), 32, 0, 1024

    def unload_module(self, module):
        pass

    def get_current_target(self):
        return GPUTarget("cuda", meter.options.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_device_interface(self):
        return SimpleNamespace(current_device=lambda: 0, get_device_properties=properties)

    def get_benchmarker(self):
        return triton.testing.do_bench

    def launcher_cls(self, src, metadata):
        # As the real driver does, so that the cache gets a module too.
        triton.runtime.build.compile_module_from_src(_LAUNCHER, "__triton_launcher")
        return lambda *args: None


def launch(kernel, size, expected, **keywords):
    """Run a kernel of the form (src, dst, n, BLOCK). On a real GPU, compare with `expected(src)`."""

    def grid(meta):
        _last.block = meta["BLOCK"]
        return (triton.cdiv(size, meta["BLOCK"]),)

    if not meter.options.gpu:
        kernel[grid](Tensor(), Tensor(), size, **keywords)
        return _last.block
    import torch

    src = torch.rand(size, device="cuda")
    dst = torch.empty_like(src)
    kernel[grid](src, dst, size, **keywords)
    torch.testing.assert_close(dst, expected(src))
    return _last.block


def forget(kernel):
    """Empty the in-memory caches of every layer around a Triton function."""
    while not isinstance(kernel, triton.runtime.JITFunction):
        for cache in getattr(kernel, "kernel_cache", ()):
            cache.clear()
        if isinstance(getattr(kernel, "cache", None), dict):
            kernel.cache.clear()
        kernel = kernel.fn
    kernel.device_caches.clear()


def configs(**keywords):
    return [triton.Config({"BLOCK": block}, num_warps=block // 64, **keywords) for block in meter.BLOCKS]


def _install():
    real_bench, real_make_ir = triton.testing.do_bench, ASTSource.make_ir
    real_build = triton.runtime.build._build

    def do_bench(call, *args, **keywords):
        if meter.options.gpu:
            times = real_bench(call, *args, **keywords)
        else:
            call()
            times = [1.0, 0.99, 1.01]
        factor = meter.slowdown(_last.block)
        return [time * factor for time in times]

    def make_ir(self, *args, **keywords):
        meter.before_compile(next(reversed(self.constants.values()), None))
        return real_make_ir(self, *args, **keywords)

    def build(name, *args, **keywords):
        meter.modules.append(name)
        return real_build(name, *args, **keywords)

    triton.testing.do_bench, ASTSource.make_ir, triton.runtime.build._build = do_bench, make_ir, build
    triton.knobs.compilation.listener = lambda *, cache_hit, **details: cache_hit or meter.count_compile()
    if not meter.options.gpu:
        triton.runtime.driver.set_active(Driver())
        install_nvidia_smi()


_install()
