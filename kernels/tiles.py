"""What the kernels that work on tiles of a matrix share: a masked load and store with 64-bit offsets."""

import triton
import triton.language as tl


@triton.jit
def _pointers(ptr, rows, cols, strides):
    return ptr + rows.to(tl.int64)[:, None] * strides[0] + cols.to(tl.int64)[None, :] * strides[1]


@triton.jit
def load_tile(ptr, rows, cols, m, n, strides):
    """These rows and columns of an `m` by `n` matrix, and zeros outside it."""
    return tl.load(_pointers(ptr, rows, cols, strides), mask=(rows[:, None] < m) & (cols[None, :] < n), other=0.0)


@triton.jit
def store_tile(ptr, rows, cols, m, n, strides, tile):
    tl.store(_pointers(ptr, rows, cols, strides), tile, mask=(rows[:, None] < m) & (cols[None, :] < n))
