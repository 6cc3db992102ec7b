"""GELU and SiLU. One kernel applies either: a `@triton.jit` function can be passed as a `tl.constexpr`."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import verify

BLOCK = 1024


@triton.jit
def _gelu(x):
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _activation_kernel(x_ptr, out_ptr, n, stride, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at * stride, mask=at < n).to(tl.float32)
    tl.store(out_ptr + at, FUNCTION(x), mask=at < n)


def _launch(x: torch.Tensor, function: triton.JITFunction) -> torch.Tensor:
    flat, out = x.reshape(-1), x.new_empty(x.shape)
    _activation_kernel[(triton.cdiv(x.numel(), BLOCK),)](flat, out, x.numel(), flat.stride(0), function, BLOCK)
    return out


@verify.kernel(reference=F.gelu, signature="... -> ...")
def gelu(x: torch.Tensor) -> torch.Tensor:
    """The exact form, with erf."""
    return _launch(x, _gelu)


@verify.kernel(reference=F.silu, signature="... -> ...")
def silu(x: torch.Tensor) -> torch.Tensor:
    return _launch(x, _silu)
