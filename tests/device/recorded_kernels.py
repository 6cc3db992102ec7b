"""Kernels whose outputs were recorded on an H200. Any change to their arithmetic changes the bits."""

import torch
import triton
import triton.language as tl


@triton.jit
def _layernorm(x_ptr, w_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * n
    out_ptr += row * n
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n
        x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        total += x
    mean = tl.sum(total, 0) / n
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n
        x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        d = tl.where(mask, x - mean, 0.0)
        squares += d * d
    var = tl.sum(squares, 0) / n
    rstd = 1.0 / tl.sqrt(var + 1e-5)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n
        x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        w = tl.load(w_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        b = tl.load(b_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        y = (x - mean) * rstd * w + b
        tl.store(out_ptr + cols, y.to(out_ptr.dtype.element_ty), mask=mask)


def layernorm(x, w, b):
    m, n = x.shape
    out = torch.empty((m, n), dtype=x.dtype, device=x.device)
    if out.numel():
        block = min(1024, triton.next_power_of_2(max(n, 1)))
        _layernorm[(m,)](x.contiguous(), w.contiguous(), b.contiguous(), out, n, BLOCK=block)
    return out


@triton.jit
def _cumsum(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * n
    out_ptr += row * n
    carry = tl.full((), 0.0, tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n
        x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        y = carry + tl.cumsum(x, 0)
        tl.store(out_ptr + cols, y.to(out_ptr.dtype.element_ty), mask=mask)
        carry += tl.sum(x, 0)


def cumsum(x):
    m, n = x.shape
    out = torch.empty((m, n), dtype=x.dtype, device=x.device)
    if out.numel():
        block = 256
        _cumsum[(m,)](x.contiguous(), out, n, BLOCK=block)
    return out


@triton.jit
def _logsumexp(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * n
    out_ptr += row
    top = tl.full((), float("-inf"), tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n
        x = tl.load(x_ptr + cols, mask=mask, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        shift = tl.where(tl.abs(new_top) == float("inf"), 0.0, new_top)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(x - shift), 0)
        top = new_top
    tl.store(out_ptr, (top + tl.log(total)).to(out_ptr.dtype.element_ty))


def logsumexp(x):
    m, n = x.shape
    out = torch.empty((m,), dtype=x.dtype, device=x.device)
    if out.numel():
        block = 128
        _logsumexp[(m,)](x.contiguous(), out, n, BLOCK=block)
    return out


@triton.jit
def _attention(q_ptr, k_ptr, v_ptr, out_ptr, m, n, d, e, scale, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    feats = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    top = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    acc = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for start in range(0, n, BLOCK):
        keys = start + tl.arange(0, BLOCK).to(tl.int64)
        scores = tl.zeros((BLOCK, BLOCK), tl.float32)
        for first in range(0, d, BLOCK_D):
            dims = first + tl.arange(0, BLOCK_D)
            q_mask = (rows[:, None] < m) & (dims[None, :] < d)
            k_mask = (dims[:, None] < d) & (keys[None, :] < n)
            q = tl.load(q_ptr + rows[:, None] * d + dims[None, :], mask=q_mask, other=0.0)
            k = tl.load(k_ptr + keys[None, :] * d + dims[:, None], mask=k_mask, other=0.0)
            scores = tl.dot(q.to(tl.float32), k.to(tl.float32), scores, input_precision="ieee")
        scores = tl.where(keys[None, :] < n, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        decay = tl.exp(top - shift)
        p = tl.exp(scores - shift[:, None])
        v_mask = (keys[:, None] < n) & (feats[None, :] < e)
        v = tl.load(v_ptr + keys[:, None] * e + feats[None, :], mask=v_mask, other=0.0)
        acc = tl.dot(p, v.to(tl.float32), acc * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(p, 1)
        top = new_top
    y = acc / total[:, None]
    out_mask = (rows[:, None] < m) & (feats[None, :] < e)
    tl.store(out_ptr + rows[:, None] * e + feats[None, :], y.to(out_ptr.dtype.element_ty), mask=out_mask)


def attention(q, k, v):
    (m, d), (n, e) = q.shape, v.shape
    out = torch.empty((m, e), dtype=q.dtype, device=q.device)
    if n == 0:
        return out.zero_()
    if out.numel():
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        grid = (triton.cdiv(m, 32), triton.cdiv(e, 32))
        _attention[grid](q, k, v, out, m, n, d, e, max(d, 1) ** -0.5, BLOCK=32, BLOCK_D=32)
    return out
