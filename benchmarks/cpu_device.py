"""Launch time on the CPU device, with all checks on, against Triton's interpreter. The target is 50 times faster."""

import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable

import torch
import triton
import triton.language as tl

import verify

ROWS, COLUMNS, DEPTH = 64, 1000, 64
TARGET = 50
ROUNDS = 3  # the two sides alternate, and the best time of each counts


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + columns
    row = tl.load(x + at, columns < n, other=float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), columns < n)


@triton.jit
def layernorm(x, weight, bias, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + at, inside, other=0.0)
    centred = tl.where(inside, row - tl.sum(row) / n, 0.0)
    scaled = centred * tl.rsqrt(tl.sum(centred * centred) / n + 1e-5)
    tl.store(out + at, scaled * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


@triton.jit
def matmul(a, b, out, k, N: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        x = tl.load(a + rows * k + inner[None, :], inner[None, :] < k, other=0.0)
        total = tl.dot(x, tl.load(b + inner[:, None] * N + columns, inner[:, None] < k, other=0.0), total)
    tl.store(out + rows * N + columns, total)


@triton.jit
def attention(q, k, v, out, n, D: tl.constexpr, BLOCK: tl.constexpr):
    features = tl.arange(0, D)[None, :]
    tile = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]) * D + features
    queries = tl.load(q + tile)
    peak, weight = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, n, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        at, inside = keys[:, None] * D + features, keys[:, None] < n
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, other=0.0))) * 0.125
        scores = tl.where(keys[None, :] < n, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        decay, p = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = tl.dot(p.to(tl.float16), tl.load(v + at, inside, other=0.0), total * decay[:, None])
        peak, weight = new_peak, weight * decay + tl.sum(p, 1)
    tl.store(out + tile, total / weight[:, None])


def seconds(launch: Callable[[], object], out: torch.Tensor, expected: torch.Tensor, repeat: int) -> float:
    launch()
    torch.testing.assert_close(out, expected, rtol=2e-3, atol=2e-3)
    return min(timeit.repeat(launch, number=1, repeat=repeat))


def measure(repeat: int) -> dict[str, float]:
    torch.manual_seed(0)
    x, y, (weight, bias) = torch.randn(ROWS, COLUMNS), torch.empty(ROWS, COLUMNS), torch.randn(2, COLUMNS)
    q, (k, v), tile = torch.randn(ROWS, DEPTH).half(), torch.randn(2, COLUMNS, DEPTH).half(), torch.empty(ROWS, DEPTH)
    a, grid = x.half(), (ROWS // 32, DEPTH // 32)
    cases = {
        "softmax": (lambda: softmax[(ROWS,)](x, y, COLUMNS, 1024), y, x.softmax(1)),
        "layernorm": (
            lambda: layernorm[(ROWS,)](x, weight, bias, y, COLUMNS, 1024),
            y,
            torch.layer_norm(x, [COLUMNS], weight, bias),
        ),
        "matmul": (lambda: matmul[grid](a, k, tile, COLUMNS, DEPTH, 32), tile, a.float() @ k.float()),
        "attention": (
            lambda: attention[grid[:1]](q, k, v, tile, COLUMNS, DEPTH, 32),
            tile,
            (q.float() @ k.float().T / 8).softmax(1) @ v.float(),
        ),
    }
    return {name: seconds(*case, repeat) for name, case in cases.items()}


def main() -> None:
    if os.environ.get("TRITON_INTERPRET"):  # Triton reads this at import, so the interpreter needs its own process
        print(json.dumps(measure(repeat=3)))
        return
    command = [sys.executable, "-m", "benchmarks.cpu_device"]
    rounds = []
    for _ in range(ROUNDS):
        theirs = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
        with verify.cpu_device():
            rounds.append((theirs, measure(repeat=100)))
    interpreted, native = (
        {name: min(times[name] for times in side) for name in theirs} for side in zip(*rounds, strict=True)
    )
    ratios = {name: interpreted[name] / native[name] for name in native}
    for name, ratio in ratios.items():
        print(f"{name:10} {interpreted[name] * 1e3:5.0f} ms / {native[name] * 1e3:5.2f} ms: {ratio:.0f}x")
    sys.exit(min(ratios.values()) < TARGET)


if __name__ == "__main__":
    main()
