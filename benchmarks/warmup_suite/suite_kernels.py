"""Tuned kernels of the kind that a transformer needs: four in tilelang, two in Triton."""

from itertools import product

import tilelang
import tilelang.language as T
import torch
import triton
import triton.language as tl

GEMM_TILES = [
    {"bm": bm, "bn": bn, "stages": stages} for bm, bn, stages in product((64, 128), (64, 128), (2, 3))
]
ROW_BLOCKS = [{"rows": rows, "threads": threads} for rows, threads in product((1, 2, 4), (128, 256))]
SQUARE_TILES = [{"tile": tile, "threads": threads} for tile, threads in product((32, 64), (128, 256))]
VECTOR_BLOCKS = [
    triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in product((256, 1024, 4096), (4, 8))
]


@tilelang.autotune(configs=GEMM_TILES)
@tilelang.jit(out_idx=[2])
def gemm(m, n, k, bm=64, bn=64, stages=2):
    @T.prim_func
    def main(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float16")):
        with T.Kernel(n // bn, m // bm, threads=128) as (column, row):
            left = T.alloc_shared((bm, 64), "float16")
            right = T.alloc_shared((64, bn), "float16")
            total = T.alloc_fragment((bm, bn), "float32")
            T.clear(total)
            for step in T.Pipelined(k // 64, num_stages=stages):
                T.copy(A[row * bm, step * 64], left)
                T.copy(B[step * 64, column * bn], right)
                T.gemm(left, right, total)
            T.copy(total, C[row * bm, column * bn])

    return main


@tilelang.autotune(configs=ROW_BLOCKS)
@tilelang.jit(out_idx=[1])
def rms_norm(m, n, rows=1, threads=128):
    @T.prim_func
    def main(X: T.Tensor((m, n), "float16"), Y: T.Tensor((m, n), "float16")):
        with T.Kernel(m // rows, threads=threads) as block:
            values = T.alloc_fragment((rows, n), "float32")
            squares = T.alloc_fragment((rows, n), "float32")
            sums = T.alloc_fragment((rows,), "float32")
            T.copy(X[block * rows, 0], values)
            for i, j in T.Parallel(rows, n):
                squares[i, j] = values[i, j] * values[i, j]
            T.reduce_sum(squares, sums, dim=1)
            for i, j in T.Parallel(rows, n):
                Y[block * rows + i, j] = values[i, j] * T.rsqrt(sums[i] / n + 1e-6)

    return main


@tilelang.autotune(configs=ROW_BLOCKS)
@tilelang.jit(out_idx=[1])
def softmax(m, n, rows=1, threads=128):
    @T.prim_func
    def main(X: T.Tensor((m, n), "float16"), Y: T.Tensor((m, n), "float16")):
        with T.Kernel(m // rows, threads=threads) as block:
            values = T.alloc_fragment((rows, n), "float32")
            peaks = T.alloc_fragment((rows,), "float32")
            sums = T.alloc_fragment((rows,), "float32")
            T.copy(X[block * rows, 0], values)
            T.reduce_max(values, peaks, dim=1)
            for i, j in T.Parallel(rows, n):
                values[i, j] = T.exp(values[i, j] - peaks[i])
            T.reduce_sum(values, sums, dim=1)
            for i, j in T.Parallel(rows, n):
                Y[block * rows + i, j] = values[i, j] / sums[i]

    return main


@tilelang.autotune(configs=SQUARE_TILES)
@tilelang.jit(out_idx=[1])
def transpose(m, n, tile=32, threads=128):
    @T.prim_func
    def main(X: T.Tensor((m, n), "float16"), Y: T.Tensor((n, m), "float16")):
        with T.Kernel(n // tile, m // tile, threads=threads) as (column, row):
            staged = T.alloc_shared((tile, tile), "float16")
            for i, j in T.Parallel(tile, tile):
                staged[i, j] = X[row * tile + i, column * tile + j]
            for j, i in T.Parallel(tile, tile):
                Y[column * tile + j, row * tile + i] = staged[i, j]

    return main


@triton.autotune(VECTOR_BLOCKS, key=["count"])
@triton.jit
def add_kernel(left, right, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(out + at, tl.load(left + at, mask=inside) + tl.load(right + at, mask=inside), mask=inside)


@triton.autotune(VECTOR_BLOCKS, key=["count"])
@triton.jit
def swiglu_kernel(gate, value, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    opening = tl.load(gate + at, mask=inside).to(tl.float32)
    tl.store(out + at, opening * tl.sigmoid(opening) * tl.load(value + at, mask=inside), mask=inside)


def elementwise(kernel, left, right):
    out = torch.empty_like(left)
    kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](left, right, out, out.numel())
    return out


def matmul(left, right):
    return gemm(left.shape[0], right.shape[1], left.shape[1])(left, right)


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def assert_near(result, expected):
    assert (result.float() - expected.float()).norm() < 1e-2 * expected.float().norm()
