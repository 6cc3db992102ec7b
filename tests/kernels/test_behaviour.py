"""What the kernels promise beyond their contracts."""

import math

import pytest
import torch

import verify
from kernels import asin, attention, fft, layer_norm, matmul, moving_average, reductions, softmax, sort


def test_asin_links_the_library_that_it_is_given(device, tmp_path):
    x = torch.rand(100, device=device)
    (copy := tmp_path / "libdevice.10.bc").write_bytes(asin.BUNDLED_LIBDEVICE.read_bytes())
    assert torch.equal(asin.asin_extern_libs(x, library=copy), asin.asin(x))
    with pytest.raises(FileNotFoundError, match=r"absent\.bc"):
        asin.asin_extern_libs(x, library=tmp_path / "absent.bc")


def test_softmax_takes_a_row_too_long_for_registers(device):
    x = torch.randn(2, softmax.LONGEST_ROW + 1, device=device)
    verify.assert_accurate(softmax.softmax(x), softmax.reference, x)


@pytest.mark.parametrize("window", [3, 200])
def test_an_outlier_spoils_only_its_own_windows(device, window):
    x = torch.ones(1000, device=device)
    x[1] = 1e30
    verify.assert_accurate(moving_average.moving_average(x, window=window)[2:], torch.clone, x[window + 1 :])


def test_nan_is_the_extreme(device):
    x = torch.tensor([[1, math.nan, 3, math.nan, -math.inf]], device=device)
    assert reductions.max(x).isnan() and reductions.min(x).isnan()
    assert reductions.argmax(x) == reductions.argmin(x) == 1


def test_sort_is_stable_across_blocks_with_zeros_and_nan(device):
    x = torch.tensor([0.0, -0.0, math.nan, -math.nan, math.inf, -1.0], device=device).repeat(3, 111)
    assert torch.equal(sort.sort(x)[1].cpu(), x.cpu().sort(stable=True).indices)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (matmul.matmul, [(2, 3), (4, 5)], "cannot multiply"),
        (fft.fft, [(12,), (12,)], "power of two"),
        (reductions.argmax, [(2, 0)], "empty row"),
        (layer_norm.layer_norm, [(2, 3), (4,), (3,)], "do not fit"),
        (attention.attention, [(1, 1, 2, 256)] * 3, "1 to 128 wide"),
        (lambda x: moving_average.moving_average(x, window=4), [(3,)], "window must be"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        function(*map(torch.zeros, shapes))
