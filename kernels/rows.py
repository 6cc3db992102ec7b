"""What the kernels that work along the last axis share: a tensor as a matrix of rows, and a masked load from one."""

import torch
import triton
import triton.language as tl


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """The leading axes merged into one. This is a view wherever the strides allow one."""
    return torch.atleast_2d(x).flatten(0, -2)


def block_for(n: int) -> int:
    """The block in which to walk a row of `n`. Each size is a compile, so there are two."""
    return 128 if n <= 128 else 1024


@triton.jit
def load_block(row_ptr, cols, n, stride, other):
    """Elements `cols` of a row of `n` in float32, and `other` past its end."""
    return tl.load(row_ptr + cols.to(tl.int64) * stride, mask=cols < n, other=other).to(tl.float32)


@triton.jit
def last(block):
    """A block cannot be indexed, so its last element is picked out by a sum."""
    return tl.sum(tl.where(tl.arange(0, block.shape[0]) == block.shape[0] - 1, block, 0.0))
