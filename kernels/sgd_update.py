"""A sparse step of gradient descent on an embedding table: `weights[rows[i]] -= lr * grads[i]`, in place.

A row that occurs several times in a batch is updated by several programs at once, hence the atomic add. The weights
are float32, whatever the gradients are.
"""

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import verify

ROWS, COLS = 8, 128


@triton.jit
def _sgd_kernel(
    weights_ptr, rows_ptr, grads_ptr, lr, n, d,
    weights_row_stride, weights_col_stride, rows_stride, grads_row_stride, grads_col_stride,
    ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    tile, col_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(d, COLS)
    at = tile // col_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tile % col_tiles * COLS + tl.arange(0, COLS)[None, :]
    mask = (at < n) & (cols < d)
    rows = tl.load(rows_ptr + at * rows_stride, mask=at < n).to(tl.int64)
    grads = tl.load(grads_ptr + at * grads_row_stride + cols * grads_col_stride, mask=mask).to(tl.float32)
    weights = weights_ptr + rows * weights_row_stride + cols * weights_col_stride
    tl.atomic_add(weights, -lr * grads, mask=mask, sem="relaxed")


def reference(weights: torch.Tensor, rows: torch.Tensor, grads: torch.Tensor, lr: float) -> torch.Tensor:
    return weights.index_add_(0, rows, -lr * grads.float())


@verify.kernel(
    reference=reference,
    signature="v d, n, n d -> v d",
    operands={"weights": verify.Operand(dtype="float32", inplace=True), "rows": verify.Operand(below="v")},
    params={"lr": st.floats(1e-4, 1)},
    gradients=False,
)
def sgd_update(weights: torch.Tensor, rows: torch.Tensor, grads: torch.Tensor, *, lr: float) -> torch.Tensor:
    n, d = grads.shape
    if rows.shape != (n,) or weights.shape[1:] != (d,):
        raise ValueError(f"grads {[n, d]} do not fit rows {list(rows.shape)} and weights {list(weights.shape)}")
    grid = (triton.cdiv(n, ROWS) * triton.cdiv(d, COLS),)
    strides = (*weights.stride(), *rows.stride(), *grads.stride())
    _sgd_kernel[grid](weights, rows, grads, float(lr), n, d, *strides, ROWS, COLS)
    return weights
