"""Causal flash attention, forward.

A program holds a block of queries and streams the keys and values up to its diagonal past them. An online softmax
rescales the running result whenever a row's maximum rises, so the matrix of scores is never stored.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import verify

from .tiles import load_tile, store_tile

WIDEST_HEAD = 128


@triton.jit
def _attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, heads, n, d, scale, q_strides, k_strides, v_strides,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(n, QUERIES)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    first = tl.program_id(0) % blocks * QUERIES
    batch, head = sequence // heads, sequence % heads
    q_ptr += batch * q_strides[0] + head * q_strides[1]
    k_ptr += batch * k_strides[0] + head * k_strides[1]
    v_ptr += batch * v_strides[0] + head * v_strides[1]
    rows, cols = first + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    q = load_tile(q_ptr, rows, cols, n, d, (q_strides[2], q_strides[3]))

    top = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, tl.minimum(first + QUERIES, n), KEYS):
        keys = start + tl.arange(0, KEYS)
        k = load_tile(k_ptr, keys, cols, n, d, (k_strides[2], k_strides[3]))
        v = load_tile(v_ptr, keys, cols, n, d, (v_strides[2], v_strides[3]))
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))  # this hides the padded keys too
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights = tl.exp(scores - shift[:, None])
        fade = tl.exp(top - shift)
        total = total * fade + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        top = new_top
    total = tl.where(total == 0, 1.0, total)  # as in torch, a row whose scores are all -inf gives zeros
    store_tile(out_ptr + sequence * n * d, rows, cols, n, d, (d, 1), mixed / total[:, None])


@verify.kernel(
    reference=lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    signature="b h n d, b h n d, b h n d -> b h n d",
    dims={"d": verify.Dim(min=1, max=WIDEST_HEAD)},
)
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    batch, heads, n, d = q.shape
    if not (q.shape == k.shape == v.shape and 1 <= d <= WIDEST_HEAD):
        shapes = [list(each.shape) for each in (q, k, v)]
        raise ValueError(f"q, k and v need one shape, with heads from 1 to {WIDEST_HEAD} wide, not {shapes}")
    out = q.new_empty(q.shape)
    width = next(size for size in (16, 64, WIDEST_HEAD) if d <= size)
    queries, keys = (64, 64) if q.itemsize == 2 else (32, 16)  # float32 runs without the tensor cores
    _attention_kernel[(batch * heads * triton.cdiv(n, queries),)](
        q, k, v, out, heads, n, d, d**-0.5, q.stride(), k.stride(), v.stride(), queries, keys, width, num_stages=2
    )
    return out
