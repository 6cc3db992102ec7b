"""Correct kernels, each of which can be given one numerical bug with `bug=`."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _row_max(x_ptr, out_ptr, n, FILL: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    best = tl.full((128,), float("-inf"), tl.float32)
    for start in range(0, n, 128):
        cols = start + tl.arange(0, 128)
        best = tl.maximum(best, tl.load(x_ptr + row * n + cols, mask=cols < n, other=FILL))
    tl.store(out_ptr + row, tl.max(best, 0))


def row_max(x, *, bug=False):
    out = x.new_empty(x.shape[0])
    _row_max[(x.shape[0],)](x.contiguous(), out, x.shape[1], FILL=0.0 if bug else float("-inf"))
    return out


@triton.jit
def _mean_square(x_ptr, out_ptr, n, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((32,), tl.float16 if BUG == "accumulator" else tl.float32)
    for start in range(0, n - n % 32 if BUG == "tail" else n, 32):
        cols = start + tl.arange(0, 32)
        x = tl.load(x_ptr + row * n + cols, mask=cols < n, other=0.0)
        if BUG != "intermediate":
            x = x.to(tl.float32)
        total += ((x * x).to(tl.float32) / n).to(total.dtype)
    tl.store(out_ptr + row, tl.sqrt(tl.sum(total.to(tl.float32), 0)))


def rms(x, *, bug=""):
    out = x.new_empty(x.shape[0])
    _mean_square[(x.shape[0],)](x.contiguous(), out, x.shape[1], BUG=bug, num_warps=1)
    return out


def rms_reference(x):
    return (x.float().square() / x.shape[1]).sum(-1).sqrt().to(x.dtype)


@triton.jit
def _pointwise(x_ptr, out_ptr, n, FORM: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    x = tl.load(x_ptr + at, mask=at < n)
    if FORM == "erf gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FORM == "tanh gelu":
        y = 0.5 * x * (1 + libdevice.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif FORM == "log1p":
        y = libdevice.log1p(x)
    else:
        y = tl.log(1 + x)
    tl.store(out_ptr + at, y, mask=at < n)


def _apply(x, form):
    out = x.new_empty(x.shape)
    _pointwise[(triton.cdiv(x.numel(), 128),)](x.contiguous(), out, x.numel(), FORM=form)
    return out


def gelu(x, *, bug=False):
    return _apply(x, "tanh gelu" if bug else "erf gelu")


def log1p(x, *, bug=False):
    return _apply(x, "log(1 + x)" if bug else "log1p")


@triton.jit
def _causal_softmax(x_ptr, out_ptr, n, AHEAD: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, 128)
    x = tl.load(x_ptr + row * n + cols, mask=(cols <= row + AHEAD) & (cols < n), other=float("-inf"))
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + row * n + cols, weights / tl.sum(weights, 0), mask=cols < n)


def causal_softmax(x, *, bug=False):
    out = x.new_empty(x.shape)
    _causal_softmax[(len(x),)](x.contiguous(), out, len(x), AHEAD=int(bug))
    return out


def causal_softmax_reference(x):
    return x.masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)


@triton.jit
def _small_matmul(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at), input_precision=PRECISION))


def small_matmul(a, b, *, bug=False):
    out = a.new_empty(16, 16)
    _small_matmul[(1,)](a.contiguous(), b.contiguous(), out, PRECISION="tf32" if bug else "ieee")
    return out
