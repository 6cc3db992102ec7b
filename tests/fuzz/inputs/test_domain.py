"""A contract that cannot be right is refused with its cause, before anything is launched."""

import pytest
from hypothesis import strategies as st

import verify
from verify import Depends, Dim, Operand
from verify.errors import UsageError


def scale(x, w, *, eps=0):
    return x * w


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": "m n -> m n"}, "has 1 operand"),
        ({"signature": "m n, n -> m k"}, "names 'k'"),
        ({"signature": "m n, n -> m"}, "returns the shapes"),
        ({"signature": "m n, n -> m n, m n"}, "returns the shapes"),
        ({"dtype": "float32"}, "unknown option 'dtype'"),
        ({"dtypes": ["fp16"]}, "unknown dtype 'fp16'"),
        ({"dtypes": []}, "empty"),
        ({"examples": 0}, "at least 1"),
        ({"dims": {"k": Dim(max=3)}}, "dims names 'k'"),
        ({"dims": {"n": 3}}, "of type Dim"),
        ({"dims": {"n": Dim(min=-1)}}, "min must be"),
        ({"dims": {"n": Dim(min=9, max=15, multiple_of=8)}}, "no sizes satisfy"),
        ({"dims": {"n": Dim(max="m"), "m": Dim(max="n")}}, "in a circle"),
        ({"dims": {"n": Dim(min=10**5), "m": Dim(min=10**5)}}, "the limit is 33,554,432"),
        ({"operands": {"y": Operand()}}, "the operands are: x, w"),
        ({"operands": {"x": Operand(layouts=["packed"])}}, "the layouts are"),
        ({"operands": {"x": Operand(min=1, max=0)}}, "above max"),
        ({"operands": {"x": Operand(below="v")}}, "names 'v'"),
        ({"operands": {"x": Operand(prepare=lambda x: x.sum())}}, "keep the shape"),
        ({"params": {"alpha": st.floats(0, 1)}}, "alpha"),
        ({"params": {"eps": Depends(lambda q: q)}}, "names 'q'"),
        ({"waive": {"slow": "it is"}}, "the kinds of finding are"),
        ({"waive": {"race": " "}}, "needs a reason"),
        ({"tolerance": 1e-3}, "verify.Ulp"),
        ({"reference": None}, "needs a reference"),
    ],
)
def test_refusal(options, message):
    arguments = {"reference": scale, "signature": "m n, n -> m n", "device": "cpu", "out": None} | options
    with pytest.raises(UsageError, match=message):
        verify.check(scale, **arguments)
