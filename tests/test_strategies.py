import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from verify import Dim, Operand, strategies
from verify.errors import UsageError

quick = settings(max_examples=40, deadline=None, database=None, derandomize=True)
searching = settings(quick, max_examples=500, phases=[Phase.generate])


@quick
@given(
    strategies.inputs(
        "m k, k, m -> m",
        ["float16", "int8"],
        dims={"k": Dim(min=4, multiple_of=4)},
        operands=[Operand(), Operand(min=1, max=2), Operand(below="k")],
    )
)
def test_inputs_fit_each_other(inputs):
    a, b, index = inputs
    assert a.shape == (len(index), len(b)) and len(b) % 4 == 0
    assert a.dtype == b.dtype and index.dtype == torch.int64
    assert ((b >= 1) & (b <= 2)).all() and ((index >= 0) & (index < len(b))).all()


@pytest.mark.parametrize("dtype", strategies.DTYPES)
@settings(quick, max_examples=15)
@given(data=st.data())
def test_every_dtype(dtype, data):
    tensor = data.draw(strategies.tensors((3, 5), dtype))
    assert tensor.dtype == getattr(torch, dtype) and tensor.shape == (3, 5)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.numel() == 0,
        lambda x: len(x) > 65535,
        lambda x: x.numel() > 1 and 0 in x.stride(),
        lambda x: x.data_ptr() % 16 != 0,
        lambda x: x.isneginf().any(),
        lambda x: x.isnan().any(),
    ],
)
def test_hard_tensors_are_reached(wanted):
    assert wanted(find(strategies.tensors("m n"), wanted, settings=searching))


def test_a_tensor_shrinks_to_a_small_plain_one():
    tensor = find(strategies.tensors("m n"), lambda x: x.shape[1] > 1, settings=quick)
    assert tensor.numel() <= 4 and tensor.is_contiguous()


@quick
@given(strategies.shapes("... 2*d", dims={"...": Dim(min=1, max=2)}))
def test_shapes(shape):
    assert len(shape) in (2, 3) and shape[-1] % 2 == 0


def test_an_unknown_class_of_values_lists_the_known():
    with pytest.raises(UsageError, match="ties"):
        strategies.tensors("n", values=["tied"])
