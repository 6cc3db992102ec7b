"""Vector addition: the smallest complete kernel, wrapper and contract."""

import torch
import triton
import triton.language as tl

import verify

BLOCK = 1024


@triton.jit
def _add_kernel(x_ptr, y_ptr, out_ptr, n, x_stride, y_stride, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < n
    x = tl.load(x_ptr + at * x_stride, mask=mask)
    y = tl.load(y_ptr + at * y_stride, mask=mask)
    tl.store(out_ptr + at, x + y, mask=mask)


@verify.kernel(
    reference=torch.add,
    signature="..., ... -> ...",
    dtypes=["float32", "float16", "bfloat16", "float64", "int32", "int64"],
)
def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, y = torch.broadcast_tensors(x, y)
    out = x.new_empty(x.shape, dtype=torch.result_type(x, y))
    # `reshape` gives a view wherever one stride can describe the tensor, and a copy elsewhere.
    x, y = (each.to(out.dtype).reshape(-1) for each in (x, y))
    _add_kernel[(triton.cdiv(out.numel(), BLOCK),)](x, y, out, out.numel(), x.stride(0), y.stride(0), BLOCK)
    return out
