"""Softmax and log-softmax of rows of any length, in two passes.

The first pass keeps a running maximum, and a running sum that is rescaled whenever the maximum rises (Milakov and
Gimelshein, "Online normalizer calculation for softmax"). The second writes the result.
"""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows, block_for, load_block


def reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, -1)


def naive_softmax(x: torch.Tensor) -> torch.Tensor:
    """Five torch ops, each with a trip through memory and a rounding to the dtype of `x`."""
    top = x.amax(-1, keepdim=True)
    shifted = x - top
    weights = shifted.exp()
    total = weights.sum(-1, keepdim=True)
    return weights / total


BASELINES = {"naive five-step": lambda x: naive_softmax(x) if x.numel() else x}


@triton.jit
def _online_softmax_kernel(x_ptr, out_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr, LOG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * row_stride
    top = float("-inf")
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        x = load_block(x_ptr, start + tl.arange(0, BLOCK), n, col_stride, float("-inf"))
        new_top = tl.maximum(top, tl.max(x))
        # While all so far is masked with -inf, subtracting the maximum would give NaN.
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        totals = totals * tl.exp(top - shift) + tl.exp(x - shift)
        top = new_top
    total = tl.sum(totals)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        shifted = load_block(x_ptr, cols, n, col_stride, 0.0) - top
        y = shifted - tl.log(total) if LOG else tl.exp(shifted) * (1.0 / total)
        tl.store(out_ptr + row * n + cols, y, mask=cols < n)


def _launch(x: torch.Tensor, log: bool) -> torch.Tensor:
    rows, out = as_rows(x), x.new_empty(x.shape)
    m, n = rows.shape
    block, warps = (8192, 16) if n > 8192 else (block_for(n), 4)
    _online_softmax_kernel[(m,)](rows, out, n, *rows.stride(), block, log, num_warps=warps)
    return out


@verify.kernel(reference=reference, signature="... n -> ... n", baselines=BASELINES)
def online_softmax(x: torch.Tensor) -> torch.Tensor:
    return _launch(x, log=False)


@verify.kernel(
    reference=lambda x: torch.log_softmax(x, -1),
    signature="... n -> ... n",
    baselines={"log of naive five-step": lambda x: naive_softmax(x).log() if x.numel() else x},
)
def log_softmax(x: torch.Tensor) -> torch.Tensor:
    return _launch(x, log=True)
