"""`softmax` and `permute` beside torch on a GPU, and `asin` beside `torch.asin`: `python -m benchmarks.kernel_speed`.

Every tensor that is timed holds at least 256 MB. A time is the median of `triton.testing.do_bench`, which empties the
L2 cache before each run. "Of a copy" is the time of `Tensor.copy_` on as many bytes, over the kernel's.
"""

import math
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton

import verify
from kernels.asin import asin, asin_extern_libs
from kernels.online_softmax import naive_softmax
from kernels.permute import permute
from kernels.softmax import softmax
from verify.device import open_device

BYTES = 2**29
TIE = 0.99  # where both run at the speed of a copy, the ratio is 1 give or take the timing noise
ROW_LENGTHS = [32, 128, 781, 1024, 4096, 16384, 32768, 50257, 131072]
PERMUTATIONS = [
    (torch.float32, (8192, 16384), (1, 0)),
    (torch.float32, (8191, 16381), (1, 0)),
    (torch.float16, (64, 2048, 2048), (0, 2, 1)),
    (torch.int8, (512, 1024, 1024), (0, 2, 1)),
    (torch.float16, (16, 4096, 32, 128), (0, 2, 1, 3)),
    (torch.float32, (1024, 1024, 127), (1, 0, 2)),
    (torch.float32, (128, 256, 64, 64), (0, 2, 3, 1)),
    (torch.uint8, (512, 512, 512, 3), (0, 3, 1, 2)),
    (torch.float32, (2**22, 4, 8), (0, 2, 1)),
    (torch.float64, (32, 32, 32, 32, 64), (4, 3, 2, 1, 0)),
]


def milliseconds(work: Callable[[], object]) -> float:
    return triton.testing.do_bench(work, warmup=5, rep=25, return_mode="median")


def compare(label: str, x: torch.Tensor, ours: Callable, *others: Callable) -> float:
    """Prints a row of a table, and returns how many times faster than the first of the others the kernel is."""
    assert x.nbytes >= 2**28
    own, copy = milliseconds(partial(ours, x)), milliseconds(partial(torch.empty_like(x).copy_, x))
    ratios = [milliseconds(partial(other, x)) / own for other in others]
    cells = [label, str(x.dtype).removeprefix("torch."), f"{2 * x.nbytes / own / 1e6:,.0f}", f"{copy / own:.0%}"]
    print("|", " | ".join(cells + [f"{ratio:.2f}x" for ratio in ratios]), "|", flush=True)
    return ratios[0]


def softmax_ratios() -> list[float]:
    print("\n| Row | Dtype | GB/s | Of a copy | Over `torch.softmax` | Over five steps |\n|---|---|---|---|---|---|")
    reference, ratios = partial(torch.softmax, dim=-1), []
    for dtype in (torch.float32, torch.float16):
        for n in ROW_LENGTHS:
            x = torch.randn(math.ceil(BYTES / dtype.itemsize / n), n, dtype=dtype, device="cuda")
            torch.testing.assert_close(softmax(x), reference(x))
            ratios.append(compare(f"{n:,}", x, softmax, reference, naive_softmax))
    return ratios


def torch_permute(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    return x.permute(dims).contiguous()


def permute_ratios() -> list[float]:
    print("\n| Shape and order | Dtype | GB/s | Of a copy | Over torch |\n|---|---|---|---|---|")
    ratios = []
    for dtype, shape, dims in PERMUTATIONS:
        x = torch.randint(0, 127, shape, dtype=dtype, device="cuda")
        assert torch.equal(permute(x, dims), torch_permute(x, dims))
        ratios.append(compare(f"{shape}, {dims}", x, partial(permute, dims=dims), partial(torch_permute, dims=dims)))
    return ratios


def tutorial_asin() -> None:
    """The comparison in Triton's libdevice tutorial."""
    torch.manual_seed(0)
    x = torch.rand(98432, device="cuda")
    theirs, exact = torch.asin(x), torch.asin(x.double())
    ulp = torch.from_numpy(np.spacing(exact.float().cpu().numpy())).cuda()
    print(f"\ntorch.asin is within {((theirs - exact).abs() / ulp).max():.2f} ULP of float64")
    for kernel in (asin, asin_extern_libs):
        ours = kernel(x)
        verify.assert_accurate(ours, torch.asin, x)
        apart = (ours - theirs).abs()
        print(
            f"{kernel.__name__}: largest difference from torch.asin {apart.max():.3e}, or {(apart / ulp).max():.0f} "
            f"ULP; {int(apart.count_nonzero()):,} of {len(x):,} differ; within "
            f"{((ours - exact).abs() / ulp).max():.2f} ULP of float64"
        )


def main() -> None:
    print(f"{open_device('cuda').name}, Triton {triton.__version__}, torch {torch.__version__}")
    slowest = {"softmax": min(softmax_ratios()), "permute": min(permute_ratios())}
    tutorial_asin()
    print("\nAt worst: " + ", ".join(f"{name} {ratio:.2f}x torch" for name, ratio in slowest.items()))
    sys.exit(min(slowest.values()) < TIE)


if __name__ == "__main__":
    main()
