"""An autotuned matrix product. Half-precision inputs run on the tensor cores, and float32 keeps all its bits."""

from typing import Any

import torch
import triton
import triton.language as tl

import verify

from .tiles import load_tile, store_tile

GROUP = 8
CONFIGS = [
    triton.Config({"ROWS": 64, "COLS": 64, "DEPTH": 32}, num_warps=4, num_stages=4),
    triton.Config({"ROWS": 32, "COLS": 32, "DEPTH": 32}, num_warps=4, num_stages=2),
    triton.Config({"ROWS": 128, "COLS": 128, "DEPTH": 64}, num_warps=8, num_stages=3),
]


def _fitting(configs: list[triton.Config], arguments: dict[str, Any], **_: Any) -> list[triton.Config]:
    """Without the tensor cores, a large tile only spills registers."""
    return [each for each in configs if arguments["a_ptr"].itemsize == 2 or each.kwargs["ROWS"] <= 64]


@triton.autotune(CONFIGS, key=["m", "n", "k"], prune_configs_by={"early_config_prune": _fitting})
@triton.jit
def _matmul_kernel(
    a_ptr, b_ptr, out_ptr, m, n, k, a_strides, b_strides,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # Programs go down a band of GROUP tile rows before they go across, so those that run together share the L2 cache.
    band_tiles = GROUP * tl.cdiv(n, COLS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(m, ROWS) - band * GROUP, GROUP)
    rows = (band * GROUP + place % height) * ROWS + tl.arange(0, ROWS)
    cols = place // height * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, k, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        a = load_tile(a_ptr, rows, inner, m, k, a_strides)
        b = load_tile(b_ptr, inner, cols, k, n, b_strides)
        total = tl.dot(a, b, total, input_precision="ieee")  # the default would cut float32 down to tf32
    store_tile(out_ptr, rows, cols, m, n, (n, 1), total)


@verify.kernel(reference=torch.matmul, signature="m k, k n -> m n")
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), (depth, n) = a.shape, b.shape
    if k != depth:
        raise ValueError(f"cannot multiply {[m, k]} by {[depth, n]}")
    out = a.new_empty(m, n)

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, config["ROWS"]) * triton.cdiv(n, config["COLS"]),)

    _matmul_kernel[grid](a, b, out, m, n, k, a.stride(), b.stride(), GROUP)
    return out
