"""The mean of each full window along the last axis, in a time that does not grow with the window.

The usual `cumsum[i + w] - cumsum[i]` subtracts two large sums, so one outlier ruins every later window. Here a row is
cut into segments of one window's length. A window is then the tail of one segment and the head of the next. Both
are cumulative sums of the window's own elements, and nothing is subtracted.
"""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows

TILE = 1024


@triton.jit
def _segments(m, windows, window, SEGMENTS: tl.constexpr):
    """The row and first column of each of this program's segments. Spare ones start past the last window."""
    segment = tl.program_id(0).to(tl.int64) * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]
    in_a_row = tl.cdiv(windows, window)
    row = segment // in_a_row
    return row, tl.where(row < m, segment % in_a_row * window, windows)


@triton.jit
def _tails_kernel(
    x_ptr, tails_ptr, m, windows, window, row_stride, col_stride, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr
):
    """For each window, the sum from its start to the end of that segment."""
    row, first = _segments(m, windows, window, SEGMENTS)
    carry = tl.zeros((SEGMENTS, 1), tl.float32)
    for start in range(0, window, BLOCK):
        place = window - 1 - (start + tl.arange(0, BLOCK)[None, :])
        cols = first + place
        x = tl.load(x_ptr + row * row_stride + cols * col_stride, mask=(place >= 0) & (first < windows), other=0.0)
        x = x.to(tl.float32)
        tl.store(tails_ptr + row * windows + cols, carry + tl.cumsum(x, axis=1), mask=(place >= 0) & (cols < windows))
        carry += tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def _average_kernel(
    x_ptr, tails_ptr, out_ptr, m, windows, window, row_stride, col_stride, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds the head of the next segment, up to the window's last element."""
    row, first = _segments(m, windows, window, SEGMENTS)
    carry = tl.zeros((SEGMENTS, 1), tl.float32)
    for start in range(0, window, BLOCK):
        place = start + tl.arange(0, BLOCK)[None, :]
        cols = first + place
        mask = (place < window) & (cols < windows)
        ends = x_ptr + row * row_stride + (cols + window - 1) * col_stride
        x = tl.load(ends, mask=mask & (place > 0), other=0.0).to(tl.float32)
        tails = tl.load(tails_ptr + row * windows + cols, mask=mask)
        tl.store(out_ptr + row * windows + cols, (tails + carry + tl.cumsum(x, axis=1)) / window, mask=mask)
        carry += tl.sum(x, axis=1, keep_dims=True)


@verify.kernel(
    reference=lambda x, window: x.unfold(-1, window, 1).mean(-1),
    signature="... n -> ... n-w+1",
    dims={"n": verify.Dim(min=1), "w": verify.Dim(min=1, max="n")},
    params={"window": verify.Depends(lambda w: w)},
)
def moving_average(x: torch.Tensor, *, window: int) -> torch.Tensor:
    rows = as_rows(x)
    m, n = rows.shape
    if not 1 <= window <= n:
        raise ValueError(f"the window must be from 1 to the row's length, {n}, not {window}")
    windows = n - window + 1
    tails, out = x.new_empty(m, windows, dtype=torch.float32), x.new_empty(*x.shape[:-1], windows)
    block = 8 if window <= 32 else 128
    grid = (triton.cdiv(m * triton.cdiv(windows, window), TILE // block),)
    _tails_kernel[grid](rows, tails, m, windows, window, *rows.stride(), TILE // block, block)
    _average_kernel[grid](rows, tails, out, m, windows, window, *rows.stride(), TILE // block, block)
    return out
