"""Variance and mean along the last axis in one pass, by a custom `tl.reduce`.

`E[x^2] - E[x]^2` loses every digit when the mean is large. Welford's method keeps a count, a mean and the squared
distances from that mean instead, and two such triples merge without cancellation.
"""

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import verify

from .rows import as_rows, block_for, load_block


@triton.jit
def _merge(count_a, mean_a, squares_a, count_b, mean_b, squares_b):
    count = count_a + count_b
    share_b = count_b / tl.maximum(count, 1.0)
    delta = mean_b - mean_a
    return count, mean_a + delta * share_b, squares_a + squares_b + (delta * count_a) * (delta * share_b)


@triton.jit
def _welford_kernel(x_ptr, var_ptr, mean_ptr, n, row_stride, col_stride, correction, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    counts = tl.zeros((BLOCK,), tl.float32)
    means = tl.zeros((BLOCK,), tl.float32)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = load_block(x_ptr + row * row_stride, cols, n, col_stride, 0.0)
        counts, means, squares = _merge(counts, means, squares, tl.where(cols < n, 1.0, 0.0), x, 0.0)
    count, mean, square = tl.reduce((counts, means, squares), 0, _merge)
    tl.store(var_ptr + row, square / tl.maximum(count - correction, 0.0))
    tl.store(mean_ptr + row, tl.where(n > 0, mean, float("nan")))


@verify.kernel(
    reference=lambda x, correction: torch.var_mean(x, -1, correction=correction),
    signature="... n -> ..., ...",
    params={"correction": st.sampled_from([1, 0])},
)
def welford(x: torch.Tensor, *, correction: float = 1) -> tuple[torch.Tensor, torch.Tensor]:
    rows, var, mean = as_rows(x), x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1])
    m, n = rows.shape
    _welford_kernel[(m,)](rows, var, mean, n, *rows.stride(), float(correction), block_for(n))
    return var, mean
