"""Each test tunes a kernel and shape of its own."""

import pytest
import torch.nn.functional as F
from suite_kernels import (
    add_kernel,
    assert_near,
    elementwise,
    matmul,
    random,
    rms_norm,
    softmax,
    swiglu_kernel,
    transpose,
)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(2048, 1024, 1024), (2048, 2048, 1024), (2048, 1024, 2048), (2048, 4096, 1024)]
)
def test_gemm(m, n, k):
    left, right = random(m, k), random(k, n)
    assert_near(matmul(left, right), left @ right)


@pytest.mark.parametrize("n", [1024, 4096])
def test_rms_norm(n):
    x = random(2048, n)
    assert_near(rms_norm(2048, n)(x), F.rms_norm(x, (n,)))


@pytest.mark.parametrize("n", [2048, 4096])
def test_softmax(n):
    x = random(2048, n)
    assert_near(softmax(2048, n)(x), x.softmax(1))


def test_transpose():
    x = random(2048, 1024)
    assert_near(transpose(2048, 1024)(x), x.T)


def test_add():
    left, right = random(2048, 1024), random(2048, 1024)
    assert_near(elementwise(add_kernel, left, right), left + right)


@pytest.mark.parametrize("n", [2048, 4096])
def test_swiglu(n):
    gate, value = random(2048, n), random(2048, n)
    assert_near(elementwise(swiglu_kernel, gate, value), F.silu(gate) * value)
