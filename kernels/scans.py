"""Running sums and products along the last axis. A program scans a row block by block, and carries the total on."""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows, block_for, last, load_block


@triton.jit
def _cumsum_kernel(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    carry = 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        y = carry + tl.cumsum(load_block(x_ptr + row * row_stride, cols, n, col_stride, 0.0))
        tl.store(out_ptr + row * n + cols, y, mask=cols < n)
        carry = last(y)


@triton.jit
def _cumprod_kernel(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    carry = 1.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        y = carry * tl.cumprod(load_block(x_ptr + row * row_stride, cols, n, col_stride, 1.0))
        tl.store(out_ptr + row * n + cols, y, mask=cols < n)
        carry = last(y)


def _launch(kernel: triton.JITFunction, x: torch.Tensor) -> torch.Tensor:
    rows, out = as_rows(x), x.new_empty(x.shape)
    m, n = rows.shape
    kernel[(m,)](rows, out, n, *rows.stride(), block_for(n))
    return out


@verify.kernel(reference=lambda x: x.cumsum(-1), signature="... n -> ... n")
def cumsum(x: torch.Tensor) -> torch.Tensor:
    return _launch(_cumsum_kernel, x)


@verify.kernel(reference=lambda x: x.float().cumprod(-1).to(x.dtype), signature="... n -> ... n")
def cumprod(x: torch.Tensor) -> torch.Tensor:
    return _launch(_cumprod_kernel, x)
