import meter
import shortcuts
import stub_gpu
import stub_torch
import triton
import triton.language as tl

if not meter.options.gpu:
    stub_torch.install()

from flag_gems.utils import libentry, libtuner

shortcuts.reuse_triton_key()


@libentry()
@libtuner(stub_gpu.configs(), key=["n"])
@triton.jit
def gems_copy(src, dst, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, tl.load(src + at, mask=at < n), mask=at < n)


@libentry()
@libtuner(stub_gpu.configs(), key=["n"])
@triton.heuristics({"POWER": lambda args: 2})
@triton.jit
def gems_square(src, dst, n, POWER: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(src + at, mask=at < n)
    tl.store(dst + at, x * x if POWER == 2 else x, mask=at < n)


EXPECTED = {"gems_copy": lambda x: x, "gems_square": lambda x: x * x}


def launch(name, size):
    return stub_gpu.launch(globals()[name], size, EXPECTED[name])


def forget():
    for name in EXPECTED:
        stub_gpu.forget(globals()[name])
