"""Layers made of the kernels and shapes that bench_operators.py tests one by one."""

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

TOKENS, WIDTH = 2048, 1024


def test_attention():
    query, key, value = (random(TOKENS, WIDTH) / 4 for _ in range(3))
    weights = softmax(TOKENS, TOKENS)(matmul(query, transpose(TOKENS, WIDTH)(key)))
    assert_near(matmul(weights, value), (query @ key.T).softmax(1) @ value)


def test_feed_forward():
    x, gate, up, down = random(TOKENS, WIDTH), *(random(WIDTH, 2048) / 32 for _ in range(3))
    hidden = elementwise(swiglu_kernel, matmul(x, gate), matmul(x, up))
    assert_near(matmul(hidden, down.T.contiguous()), (F.silu(x @ gate) * (x @ up)) @ down.T)


def test_residual_projection():
    x, weight = random(TOKENS, WIDTH), random(WIDTH, WIDTH) / 32
    out = elementwise(add_kernel, x, matmul(rms_norm(TOKENS, WIDTH)(x), weight))
    assert_near(out, x + F.rms_norm(x, (WIDTH,)) @ weight)


def test_output_head():
    x, weight = random(TOKENS, WIDTH), random(WIDTH, 4096) / 32
    out = softmax(TOKENS, 4096)(matmul(rms_norm(TOKENS, WIDTH)(x), weight))
    assert_near(out, (F.rms_norm(x, (WIDTH,)) @ weight).softmax(1))
