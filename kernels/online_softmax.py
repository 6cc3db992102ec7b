"""Softmax and log-softmax of rows of any length, in two passes.

The first pass keeps a running maximum, and a running sum that is rescaled whenever the maximum rises (Milakov and
Gimelshein, "Online normalizer calculation for softmax"). The second writes the result.
"""

import torch
import triton
import triton.language as tl

import verify

from .rows import as_rows, block_for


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
def _absorb(top, total, x):
    """The running maximum and sum, with one more block taken in."""
    new_top = tl.maximum(top, tl.max(x))
    # While all so far is masked with -inf, subtracting the maximum would give NaN.
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    return new_top, total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))


@triton.jit
def _normalised(x, top, total, LOG: tl.constexpr):
    return x - top - tl.log(total) if LOG else tl.exp(x - top) * (1.0 / total)


@triton.jit
def _online_softmax_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr, LOG: tl.constexpr):
    # Triton makes wide accesses only where it can see that offset and length divide by 16. So a row of any length,
    # such as a vocabulary's, is split into such a body and the few elements at its two ends.
    row_start = tl.program_id(0).to(tl.int64) * n
    body_start = tl.cdiv(row_start, 16) * 16
    head = tl.minimum(body_start - row_start, n).to(tl.int32)
    body = (n - head) // 16 * 16
    lanes = tl.arange(0, 32)
    ends = tl.where(lanes < head, lanes, lanes + body)
    x_ends = tl.load(x_ptr + row_start + ends, mask=ends < n, other=float("-inf")).to(tl.float32)

    top, total = _absorb(float("-inf"), 0.0, x_ends)
    blocks = tl.cdiv(body, BLOCK)
    for block in range(blocks):
        cols = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + body_start + cols, mask=cols < body, other=float("-inf"))
        top, total = _absorb(top, total, x.to(tl.float32))

    tl.store(out_ptr + row_start + ends, _normalised(x_ends, top, total, LOG), mask=ends < n)
    for block in range(blocks):  # backwards, since what was read last is still in the cache
        cols = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + body_start + cols, mask=cols < body).to(tl.float32)
        tl.store(out_ptr + body_start + cols, _normalised(x, top, total, LOG), mask=cols < body)


def _launch(x: torch.Tensor, log: bool) -> torch.Tensor:
    rows, out = as_rows(x).contiguous(), x.new_empty(x.shape)
    m, n = rows.shape
    block, warps = (8192, 16) if n > 8192 else (block_for(n), 4)
    _online_softmax_kernel[(m,)](rows, out, n, block, log, num_warps=warps)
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
