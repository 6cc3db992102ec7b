"""Sum, extremes and their places along the last axis.

A program walks one row. Each lane keeps a partial result, and the lanes meet once, at the end. As in torch, NaN is
the extreme of any row that holds one, and of equal extremes the first wins.
"""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows, block_for, load_block

NOT_EMPTY = {"n": verify.Dim(min=1)}


@triton.jit
def _sum_kernel(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        totals += load_block(x_ptr + row * row_stride, start + tl.arange(0, BLOCK), n, col_stride, 0.0)
    tl.store(out_ptr + row, tl.sum(totals))


@triton.jit
def _larger(a, b):
    """`tl.max` and plain `tl.maximum` pass over NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _max_kernel(x_ptr, out_ptr, n, row_stride, col_stride, SIGN: tl.constexpr, BLOCK: tl.constexpr):
    """With a `SIGN` of -1 it finds the minimum."""
    row = tl.program_id(0).to(tl.int64)
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, n, BLOCK):
        x = load_block(x_ptr + row * row_stride, start + tl.arange(0, BLOCK), n, col_stride, SIGN * float("-inf"))
        tops = _larger(tops, SIGN * x)
    tl.store(out_ptr + row, SIGN * tl.reduce(tops, 0, _larger))


@triton.jit
def _winner(a, a_at, b, b_at):
    a_nan, b_nan = a != a, b != b
    tied = (a == b) | (a_nan & b_nan)
    a_wins = tl.where(tied, a_at < b_at, (a > b) | a_nan)
    return tl.where(a_wins, a, b), tl.where(a_wins, a_at, b_at)


@triton.jit
def _argmax_kernel(x_ptr, out_ptr, n, row_stride, col_stride, SIGN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    tops = tl.full((BLOCK,), float("-inf"), tl.float32)
    places = tl.arange(0, BLOCK).to(tl.int64)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = load_block(x_ptr + row * row_stride, cols, n, col_stride, SIGN * float("-inf"))
        tops, places = _winner(tops, places, SIGN * x, cols)
    _, place = tl.reduce((tops, places), 0, _winner)
    tl.store(out_ptr + row, place)


def _launch(kernel: triton.JITFunction, x: torch.Tensor, dtype: torch.dtype, **constants: int) -> torch.Tensor:
    rows, out = as_rows(x), x.new_empty(x.shape[:-1], dtype=dtype)
    m, n = rows.shape
    if n == 0 and kernel is not _sum_kernel:
        raise ValueError("an empty row has no largest or smallest element")
    kernel[(m,)](rows, out, n, *rows.stride(), BLOCK=block_for(n), **constants)
    return out


@verify.kernel(reference=lambda x: x.sum(-1), signature="... n -> ...")
def sum(x: torch.Tensor) -> torch.Tensor:
    return _launch(_sum_kernel, x, x.dtype)


@verify.kernel(reference=lambda x: x.amax(-1), signature="... n -> ...", dims=NOT_EMPTY)
def max(x: torch.Tensor) -> torch.Tensor:
    return _launch(_max_kernel, x, x.dtype, SIGN=1)


@verify.kernel(reference=lambda x: x.amin(-1), signature="... n -> ...", dims=NOT_EMPTY)
def min(x: torch.Tensor) -> torch.Tensor:
    return _launch(_max_kernel, x, x.dtype, SIGN=-1)


@verify.kernel(reference=lambda x: x.argmax(-1), signature="... n -> ...", dims=NOT_EMPTY)
def argmax(x: torch.Tensor) -> torch.Tensor:
    return _launch(_argmax_kernel, x, torch.int64, SIGN=1)


@verify.kernel(reference=lambda x: x.argmin(-1), signature="... n -> ...", dims=NOT_EMPTY)
def argmin(x: torch.Tensor) -> torch.Tensor:
    return _launch(_argmax_kernel, x, torch.int64, SIGN=-1)
