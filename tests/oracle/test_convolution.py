"""The convolution that goes tap by tap gives what torch's gives."""

import pytest
import torch

from verify.oracle.tape.convolution import quicker

aten = torch.ops.aten
GROUPS = 100
# Channels of a group in and out, the image, the taps, then stride, padding and dilation.
CASES = [
    (1, 1, [9], [4], [1], [3], [1]),
    (1, 2, [11], [3], [2], [0], [2]),
    (3, 2, [7, 8], [2, 3], [2, 3], [1, 0], [1, 2]),
    (2, 1, [4, 5], [2, 2], [2], [1], [1]),
    (1, 1, [3, 4, 5], [1, 2, 2], [1, 1, 3], [0, 1, 2], [1, 1, 1]),
]


@pytest.mark.parametrize("odd", [0.0, float("inf")])
@pytest.mark.parametrize(("inputs", "outputs", "image", "taps", "stride", "padding", "dilation"), CASES)
def test_results_and_gradients_are_torchs(inputs, outputs, image, taps, stride, padding, dilation, odd):
    torch.manual_seed(0)
    shapes = (2, GROUPS * inputs, *image), (GROUPS * outputs, inputs, *taps), (GROUPS * outputs,)
    x, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    x.view(-1)[5] = weight.view(-1)[-1] = odd
    options = stride, padding, dilation, False, [0] * len(image), GROUPS
    dy = torch.randn_like(aten.convolution(x, weight, bias, *options))
    calls = [(aten.convolution.default, (x, weight, each, *options)) for each in (bias, None)]
    calls += [(aten.convolution_backward.default, (dy, x, weight, [len(bias)], *options, [True] * 3))]
    for op, args in calls:
        assert quicker(op, args) is not op
        torch.testing.assert_close(quicker(op, args)(*args), op(*args), equal_nan=True)


def test_few_groups_and_transposed_convolutions_are_left_to_torch():
    x, op = torch.ones(1, GROUPS, 5, dtype=torch.float64), aten.convolution.default
    assert quicker(op, (x, x.new_ones(4, GROUPS, 2), None, [1], [0], [1], False, [0], 1)) is op
    assert quicker(op, (x, x.new_ones(GROUPS, 1, 2), None, [1], [0], [1], True, [0], GROUPS)) is op
