"""Layer normalisation over the last axis, forward and backward.

The forward pass saves each row's mean and reciprocal standard deviation. The gradients of weight and bias are sums
over rows; groups of rows are summed apart and then together, so that the result is the same in every run.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import strategies as st

import verify

from .rows import as_rows, block_for, load_block
from .tiles import load_tile

ROWS, COLS = 16, 64  # the tile in which the gradients of weight and bias are summed
MOST_GROUPS = 64


@triton.jit
def _forward_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, mean_ptr, rstd_ptr, n, eps, x_strides, weight_stride, bias_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_strides[0]
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        totals += load_block(x_ptr, start + tl.arange(0, BLOCK), n, x_strides[1], 0.0)
    mean = tl.sum(totals) / n
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        centred = tl.where(cols < n, load_block(x_ptr, cols, n, x_strides[1], 0.0) - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares) / n + eps)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        normal = (load_block(x_ptr, cols, n, x_strides[1], 0.0) - mean) * rstd
        weight = load_block(weight_ptr, cols, n, weight_stride, 0.0)
        bias = load_block(bias_ptr, cols, n, bias_stride, 0.0)
        tl.store(out_ptr + row * n + cols, normal * weight + bias, mask=cols < n)


@triton.jit
def _input_grad_kernel(
    x_ptr, weight_ptr, grad_ptr, mean_ptr, rstd_ptr, out_ptr, n, x_strides, weight_stride, grad_strides,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalising takes out a row's mean and its length, so the gradient loses its parts along both."""
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_strides[0]
    grad_ptr += row * grad_strides[0]
    mean, rstd = tl.load(mean_ptr + row), tl.load(rstd_ptr + row)
    along_ones = tl.zeros((BLOCK,), tl.float32)
    along_normal = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        normal = (load_block(x_ptr, cols, n, x_strides[1], 0.0) - mean) * rstd
        grad = load_block(grad_ptr, cols, n, grad_strides[1], 0.0) * load_block(weight_ptr, cols, n, weight_stride, 0.0)
        along_ones += grad
        along_normal += grad * normal
    shift, stretch = tl.sum(along_ones) / n, tl.sum(along_normal) / n
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        normal = (load_block(x_ptr, cols, n, x_strides[1], 0.0) - mean) * rstd
        grad = load_block(grad_ptr, cols, n, grad_strides[1], 0.0) * load_block(weight_ptr, cols, n, weight_stride, 0.0)
        tl.store(out_ptr + row * n + cols, (grad - shift - stretch * normal) * rstd, mask=cols < n)


@triton.jit
def _parameter_grad_kernel(
    x_ptr, grad_ptr, mean_ptr, rstd_ptr, weight_sums_ptr, bias_sums_ptr, m, n, x_strides, grad_strides,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    group = tl.program_id(1).to(tl.int64)
    weight_sums = tl.zeros((ROWS, COLS), tl.float32)
    bias_sums = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(group * ROWS, m, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)
        mean = tl.load(mean_ptr + rows, mask=rows < m, other=0.0)[:, None]
        rstd = tl.load(rstd_ptr + rows, mask=rows < m, other=0.0)[:, None]
        x = load_tile(x_ptr, rows, cols, m, n, x_strides).to(tl.float32)
        grad = load_tile(grad_ptr, rows, cols, m, n, grad_strides).to(tl.float32)
        weight_sums += grad * ((x - mean) * rstd)
        bias_sums += grad
    tl.store(weight_sums_ptr + group * n + cols, tl.sum(weight_sums, axis=0), mask=cols < n)
    tl.store(bias_sums_ptr + group * n + cols, tl.sum(bias_sums, axis=0), mask=cols < n)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
        rows, out = as_rows(x), x.new_empty(x.shape)
        m, n = rows.shape
        mean, rstd = (x.new_empty(m, dtype=torch.float32) for _ in range(2))
        strides = (rows.stride(), weight.stride(0), bias.stride(0))
        _forward_kernel[(m,)](rows, weight, bias, out, mean, rstd, n, eps, *strides, block_for(n))
        ctx.save_for_backward(rows, weight, mean, rstd)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, rstd = ctx.saved_tensors
        (m, n), x_grad, grad = x.shape, x.new_empty(grad.shape), as_rows(grad)
        strides = (x.stride(), weight.stride(0), grad.stride())
        _input_grad_kernel[(m,)](x, weight, grad, mean, rstd, x_grad, n, *strides, block_for(n))
        groups = min(triton.cdiv(m, ROWS), MOST_GROUPS)
        weight_sums, bias_sums = (x.new_empty(groups, n, dtype=torch.float32) for _ in range(2))
        _parameter_grad_kernel[(triton.cdiv(n, COLS), groups)](
            x, grad, mean, rstd, weight_sums, bias_sums, m, n, x.stride(), grad.stride(), ROWS, COLS
        )
        return x_grad, weight_sums.sum(0), bias_sums.sum(0), None  # autograd casts each to its parameter's dtype


@verify.kernel(
    reference=lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps),
    signature="... n, n, n -> ... n",
    params={"eps": st.sampled_from([1e-5, 1e-6, 1e-2])},
)
def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float = 1e-5) -> torch.Tensor:
    if not x.shape[-1:] == weight.shape == bias.shape:
        raise ValueError(f"weight {list(weight.shape)} and bias {list(bias.shape)} do not fit x {list(x.shape)}")
    return _LayerNorm.apply(x, weight, bias, eps)
