"""A user's small project: one right kernel and one wrong one, whose Triton code is in a file of its own."""

HELPERS = """
import torch
import triton
import triton.language as tl

assert torch.cuda.get_device_capability() >= (7, 0)  # as many libraries ask at import


@triton.jit(do_not_specialize=["n"])
def scale_kernel(x, y, n, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.load(x + offsets, offsets < n) * factor, offsets < n)


def scale(x, factor):
    x = x.contiguous()
    y = torch.empty_like(x)
    if x.numel():
        scale_kernel[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), factor, BLOCK=128)
    return y
"""

KERNELS = """
import verify
from scaling import scale


@verify.kernel(reference=lambda x: x * 0.5, signature="n -> n", dtypes=["float32"])
def halve(x):
    return scale(x, 0.5)


@verify.kernel(reference=lambda x: x / 3, signature="n -> n", dtypes=["float32"])
def third(x):
    return scale(x, 0.333)
"""


def write(folder):
    (folder / "scaling.py").write_text(HELPERS)
    (folder / "mine.py").write_text(KERNELS)
