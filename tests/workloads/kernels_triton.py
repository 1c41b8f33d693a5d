import shortcuts
import stub_gpu
import triton
import triton.language as tl

shortcuts.reuse_triton_key()
pre_hook_calls = []


@triton.autotune(stub_gpu.configs(), key=["n"])
@triton.jit
def scale(src, dst, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, tl.load(src + at, mask=at < n) * 3.0, mask=at < n)


@triton.jit
def fill(src, dst, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, 7.0, mask=at < n)


@triton.autotune(stub_gpu.configs(pre_hook=lambda args: pre_hook_calls.append(args["BLOCK"])), key=["n"])
@triton.jit
def clear(src, dst, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, 0.0, mask=at < n)


@triton.autotune(stub_gpu.configs()[:1], key=["n"])
@triton.jit
def single(src, dst, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(dst + at, -tl.load(src + at, mask=at < n), mask=at < n)


EXPECTED = {
    "scale": lambda x: x * 3,
    "fill": lambda x: x * 0 + 7,
    "clear": lambda x: x * 0,
    "single": lambda x: -x,
}


def launch(name, size):
    if name == "fill":
        stub_gpu.launch(fill, size, EXPECTED[name], BLOCK=512)
        return None
    block = stub_gpu.launch(globals()[name], size, EXPECTED[name])
    assert name != "clear" or pre_hook_calls[-1] == block, "launched without its pre_hook"
    return block


def forget():
    for name in EXPECTED:
        stub_gpu.forget(globals()[name])
