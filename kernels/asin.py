"""Arcsine through libdevice, the library of NVIDIA's math functions that Triton links into a kernel."""

from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import verify

BLOCK = 1024
DTYPES = ["float32", "float16", "bfloat16", "float64"]
BUNDLED_LIBDEVICE = Path(triton.__file__).parent / "backends" / "nvidia" / "lib" / "libdevice.10.bc"

# Outside [-1, 1] every result is NaN, so a few values there are enough.
DOMAIN = verify.Operand(min=-1, max=1, also=[-1.5, 1.0078125, float("inf"), float("nan")])


@triton.jit
def _asin_kernel(x_ptr, out_ptr, n, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at * stride, mask=at < n)
    if x.dtype != tl.float64:  # libdevice has no half-precision functions
        x = x.to(tl.float32)
    tl.store(out_ptr + at, libdevice.asin(x), mask=at < n)


def _launch(x: torch.Tensor, **options: object) -> torch.Tensor:
    flat, out = x.reshape(-1), x.new_empty(x.shape)
    _asin_kernel[(triton.cdiv(x.numel(), BLOCK),)](flat, out, x.numel(), flat.stride(0), BLOCK, **options)
    return out


@verify.kernel(reference=torch.asin, signature="... -> ...", dtypes=DTYPES, operands={"x": DOMAIN})
def asin(x: torch.Tensor) -> torch.Tensor:
    """With the libdevice that Triton finds by itself."""
    return _launch(x)


@verify.kernel(reference=torch.asin, signature="... -> ...", dtypes=DTYPES, operands={"x": DOMAIN})
def asin_extern_libs(x: torch.Tensor, *, library: str | Path = BUNDLED_LIBDEVICE) -> torch.Tensor:
    """With the libdevice at a given path, such as a CUDA toolkit's `nvvm/libdevice/libdevice.10.bc`."""
    return _launch(x, extern_libs={"libdevice": str(library)})
