"""`x.permute(dims).contiguous()` for any rank, dtype and strides, bit for bit.

Permuting only relabels the axes, so the work is to copy a strided view into fresh memory:

1. Axes of size 1 are dropped, and neighbours that are adjacent in memory are merged. Each axis left costs a division.
2. Offsets are 32 bits wide unless the tensor needs 64.
3. If the last axis is also the fastest one in the source, elements move in the widest aligned unit, up to 16 bytes.
4. If another axis is the fastest, as when the last two swap, tiles of those two axes are read along one and written
   along the other.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import verify

# Elements move as integers: no NaN loses its payload, and all dtypes of one width share a compiled kernel.
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
WIDEST_UNIT = 16  # bytes
BLOCK = 512
TILE = 4096  # elements


@triton.jit
def _offset(index, shape, strides):
    """Where element `index` of a row-major walk over `shape` lies."""
    offset = tl.zeros_like(index)
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        offset += index % shape[axis] * strides[axis]
        index //= shape[axis]
    return offset + index * strides[0]


@triton.jit
def _copy_kernel(x_ptr, out_ptr, units, shape, strides, WORDS: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr):
    """Sizes and strides count units of `WORDS` words. Triton moves each unit with one instruction."""
    unit = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)[:, None]
    word = tl.arange(0, WORDS)[None, :]
    x = tl.load(x_ptr + (_offset(unit, shape, strides) * WORDS + word), mask=unit < units)
    tl.store(out_ptr + (unit * WORDS + word), x, mask=unit < units)


@triton.jit
def _transpose_kernel(
    x_ptr, out_ptr, batch_shape, x_batch_strides, out_batch_strides, m, n, x_row_stride, x_col_stride, out_row_stride,
    INDEX: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Triton passes the tile through shared memory, so that both the load and the store are coalesced."""
    tile = tl.program_id(0).to(INDEX)
    row_tiles, col_tiles = tl.cdiv(m, ROWS), tl.cdiv(n, COLS)
    cols = tile % col_tiles * COLS + tl.arange(0, COLS)[None, :]
    rows = tile // col_tiles % row_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    batch = tile // col_tiles // row_tiles
    x_ptr += _offset(batch, batch_shape, x_batch_strides)
    out_ptr += _offset(batch, batch_shape, out_batch_strides)
    mask = (rows < m) & (cols < n)
    x = tl.load(x_ptr + (rows * x_row_stride + cols * x_col_stride), mask=mask)
    tl.store(out_ptr + (rows * out_row_stride + cols), x, mask=mask)


def simplified(view: torch.Tensor) -> torch.Tensor:
    """The same elements in the same order, with as few axes as can be, and at least one."""
    shape: list[int] = []
    strides: list[int] = []
    for size, stride in zip(view.shape, view.stride(), strict=True):
        if size == 1:
            continue
        if shape and strides[-1] == size * stride:
            shape[-1], strides[-1] = shape[-1] * size, stride
        else:
            shape.append(size)
            strides.append(stride)
    return view.as_strided(shape or [1], strides or [1])


def index_dtype(view: torch.Tensor) -> tl.dtype:
    farthest = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return tl.int32 if max(farthest, view.numel()) + TILE < 2**31 else tl.int64


def unit_bytes(view: torch.Tensor) -> int:
    """The most bytes that lie together and aligned everywhere in the view."""
    if view.stride(-1) != 1:
        return view.itemsize
    lengths = (view.shape[-1], view.storage_offset(), *view.stride()[:-1])
    return math.gcd(WIDEST_UNIT, view.data_ptr(), math.gcd(*lengths) * view.itemsize)


def _copy(view: torch.Tensor, out: torch.Tensor) -> None:
    unit = unit_bytes(view)
    word = WORDS[min(unit, 8)]
    view, out = view.view(word), out.view(word)
    words = unit // word.itemsize
    shape = (*view.shape[:-1], view.shape[-1] // words)
    strides = (*(stride // words for stride in view.stride()[:-1]), view.stride(-1))
    units = math.prod(shape)
    _copy_kernel[(triton.cdiv(units, BLOCK),)](view, out, units, shape, strides, words, index_dtype(view), BLOCK)


def _transpose(view: torch.Tensor, out: torch.Tensor, fastest: int) -> None:
    view, out = view.movedim(fastest, -2), out.movedim(fastest, -2)
    if view.dim() == 2:
        view, out = view[None], out[None]
    *batch_shape, m, n = view.shape
    short = next((side for side in (4, 16) if min(m, n) <= side), 64)  # a square tile would be mostly masked
    rows, cols = (short, TILE // short) if m <= n else (TILE // short, short)
    grid = (math.prod(batch_shape) * triton.cdiv(m, rows) * triton.cdiv(n, cols),)
    _transpose_kernel[grid](
        view, out, tuple(batch_shape), view.stride()[:-2], out.stride()[:-2], m, n, *view.stride()[-2:], out.stride(-2),
        index_dtype(view), rows, cols, num_warps=8,
    )  # fmt: skip


@verify.kernel(
    reference=lambda x, dims: x.permute(dims).contiguous(),
    signature="... -> ...",
    dtypes=[
        *("float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "float8_e5m2"),
        *("int64", "int32", "int16", "int8", "uint8", "bool"),
    ],
    dims={"...": verify.Dim(min=0, max=5)},
    params={"dims": verify.Depends(lambda x: st.permutations(range(len(x))))},
)
def permute(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    view = x.detach().resolve_conj().resolve_neg().permute(tuple(dims))
    result = view.new_empty(view.shape)
    if not view.numel():
        return result
    view, out = (torch.view_as_real(each) if each.is_complex() else each for each in (view, result))
    view = simplified(view).view(WORDS[view.itemsize])
    out = out.view(view.shape).view(view.dtype)
    fastest = min(range(view.dim()), key=lambda axis: view.stride(axis) or math.inf)
    if view.stride(fastest) < view.stride(-1) and view.shape[fastest] * view.shape[-1] >= TILE // 8:
        _transpose(view, out, fastest)
    else:
        _copy(view, out)
    return result
