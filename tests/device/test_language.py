"""Triton's vocabulary gives the right values. `tests/hardware` and `test_recordings.py` hold it to a GPU's bits."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("on_cpu")


def small_integers(*shape, dtype=torch.int32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def scratch(size, alignment, stream):
    return torch.empty(size, dtype=torch.int8, device="cuda")


def test_reductions_scans_sort_and_histogram():
    @triton.jit
    def kernel(x, out, counts):
        lanes = tl.arange(0, 256)
        values = tl.load(x + lanes)
        tl.store(out + lanes, tl.cumsum(values, 0) + tl.sum(values) * tl.argmax(values, 0))
        tl.store(x + lanes, tl.sort(values))
        tl.store(counts + tl.arange(0, 32), tl.histogram(values + 3, 32))

    x, out, counts = small_integers(256), small_integers(256), small_integers(32)
    original = x.clone()
    kernel[(1,)](x, out, counts)
    assert out.tolist() == (original.cumsum(0) + original.sum() * original.argmax()).tolist()
    assert x.equal(original.sort().values)
    assert counts.tolist() == torch.bincount(original + 3, minlength=32).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_atomic_sums_under_contention(dtype):
    @triton.jit
    def kernel(x, total):
        lanes = tl.arange(0, 256)
        tl.atomic_add(total + lanes, tl.load(x + tl.program_id(0) * 256 + lanes))

    x, total = small_integers(9, 256, dtype=dtype), torch.zeros(256, dtype=dtype)
    kernel[(9,)](x, total)
    assert total.equal(x.sum(0))


def test_the_other_atomics():
    @triton.jit
    def kernel(x, out, extremes):
        lanes = tl.arange(0, 4)
        value, zero = tl.load(x + lanes), lanes * 0
        tl.atomic_and(out + zero, value)
        tl.atomic_or(out + 1 + zero, value)
        tl.atomic_xor(out + 2 + zero, value)
        tl.atomic_min(extremes + zero, -value.to(tl.float32))
        tl.atomic_max(extremes + 1 + zero, -value.to(tl.float32))

    out, extremes = torch.tensor([-1, 0, 0], dtype=torch.int32), torch.tensor([0.0, -99.0])
    kernel[(1,)](torch.tensor([3, 7, 11, 19], dtype=torch.int32), out, extremes)
    assert (out.tolist(), extremes.tolist()) == ([3, 31, 28], [-19, -3])


@triton.jit
def matmul(a, b, c, a_row, a_column, b_row, b_column, k, M: tl.constexpr):
    rows, columns, inner = tl.arange(0, M)[:, None], tl.arange(0, 32), tl.arange(0, 32)
    total = tl.zeros((M, 32), c.dtype.element_ty)
    for start in range(0, k, 32):
        x = tl.load(a + rows * a_row + (start + inner) * a_column)
        y = tl.load(b + (start + inner[:, None]) * b_row + columns * b_column)
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * 32 + columns, total)


@pytest.mark.parametrize(
    ("dtype", "rows", "transposed"),
    [(torch.float16, 16, False), (torch.bfloat16, 64, False), (torch.float16, 128, True), (torch.float32, 64, True)],
)
def test_tensor_cores_in_each_layout(dtype, rows, transposed):
    a, b, c = small_integers(rows, 96, dtype=dtype), small_integers(96, 32, dtype=dtype), torch.empty(rows, 32)
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    matmul[(1,)](a, b, c, *a.stride(), *b.stride(), 96, rows)
    assert c.equal(a.float() @ b.float())


def test_descriptors_pad_loads_and_clip_stores():
    @triton.jit
    def kernel(x, out):
        made_here = tl.make_tensor_descriptor(x, [12, 24], [24, 1], [16, 32])
        tile = made_here.load([0, 0]) + 1
        out.store([0, 0], tile)
        out.atomic_add([16, 0], tile)

    triton.set_allocator(scratch)
    x, out = small_integers(12, 24, dtype=torch.float32), torch.ones(30, 28)
    kernel[(1,)](x, TensorDescriptor.from_tensor(out, [16, 32]))
    tile = torch.nn.functional.pad(x, (0, 4, 0, 4)) + 1
    assert out.equal(torch.cat([tile, tile[:14] + 1]))


def test_calls_tuples_and_scalar_arguments():
    @triton.jit(noinline=True)
    def divided(x, by):
        return x // by, x % by

    @triton.jit
    def kernel(pair, scale, flag, absent):
        quotient, remainder = divided(tl.load(pair[0]).to(tl.int32), pair[1])
        if flag and absent is None:
            tl.store(pair[0], quotient * scale + remainder)

    x = torch.tensor([47.0])
    kernel[(1,)]((x, 10), 0.5, True, None)
    assert x == 9


def test_device_print_writes_each_element(capsys):
    @triton.jit
    def kernel(x):
        tl.device_print("x", tl.load(x + tl.arange(0, 32)))

    kernel[(1,)](torch.arange(32) / 4, num_warps=1)
    assert capsys.readouterr().out.splitlines()[5] == "pid (0, 0, 0) idx ( 5) x: 1.250000"


def test_the_callers_denormal_mode_does_not_reach_the_kernel():
    @triton.jit
    def double(x):
        tl.store(x, tl.load(x) * 2)

    bits = torch.tensor([3], dtype=torch.int32)
    torch.set_flush_denormal(True)
    try:
        double[(1,)](bits.view(torch.float32))
    finally:
        torch.set_flush_denormal(False)
    assert bits == 6


def test_a_chain_of_cases_compiled_to_a_jump_table():
    @triton.jit
    def kernel(x):
        program = tl.program_id(0)
        if program == 0:
            tl.store(x, 5)
        elif program == 1:
            tl.atomic_add(x + 1, 7)
        elif program == 2:
            tl.atomic_max(x + 2, 9)
        elif program == 3:
            tl.atomic_or(x + 3, 11)
        elif program == 4:
            tl.atomic_xor(x + 4, 12)
        elif program == 5:
            tl.atomic_xchg(x + 5, 13)

    x = torch.zeros(7, dtype=torch.int32)
    kernel[(7,)](x)
    assert x.tolist() == [5, 7, 9, 11, 12, 13, 0]


def test_a_persistent_matmul_with_specialised_warps():
    @triton.jit
    def kernel(a, b, c, m, k):
        a_tiles = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
        b_tiles = tl.make_tensor_descriptor(b, [128, k], [k, 1], [128, 64])
        c_tiles = tl.make_tensor_descriptor(c, [m, 128], [128, 1], [128, 128])
        for tile in tl.range(tl.program_id(0), tl.cdiv(m, 128), 2, warp_specialize=True):
            total = tl.zeros((128, 128), tl.float32)
            for step in range(tl.cdiv(k, 64)):
                total = tl.dot(a_tiles.load([tile * 128, step * 64]), b_tiles.load([0, step * 64]).T, total)
            c_tiles.store([tile * 128, 0], total.to(tl.float16))

    triton.set_allocator(scratch)
    a, b = small_integers(384, 320, dtype=torch.half), small_integers(128, 320, dtype=torch.half)
    c = torch.empty(384, 128, dtype=torch.half)
    assert kernel[(2,)](a, b, c, 384, 320).metadata.num_warps > 4
    assert c.float().equal(a.float() @ b.float().T)
