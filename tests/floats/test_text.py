import numpy as np
import pytest

from verify.errors import UsageError
from verify.floats import FORMATS, edge_values, parse_number, to_text


@pytest.mark.parametrize("name", [*FORMATS, "int8", "int64", "uint64"])
def test_text_round_trips(name):
    for value in edge_values(name):
        assert parse_number(to_text(value), name).tobytes() == np.array([value]).tobytes()


def test_hex_has_no_trailing_zeros():
    assert [to_text(np.float32(x)) for x in (-1.5, 16, -0.0)] == ["-0x1.8p+0", "0x1p+4", "-0x0p+0"]


@pytest.mark.parametrize("text", ["1.00000005960464477539062500001", "0x1.000001000000000001p0"])
def test_text_just_past_a_tie_is_rounded_once(text):
    assert parse_number(text, "float32")[0] == 1 + 2.0**-23


@pytest.mark.parametrize(
    ("text", "name", "complaint"),
    [
        ("one", "float32", "is no float32 value"),
        ("0x", "float32", "is no float32 value"),
        ("1.5", "int32", "is no int32 value"),
        ("1e39", "float32", "outside the range"),
        ("1e999", "float64", "outside the range"),
        ("inf", "float8_e4m3fn", "outside the range"),
        ("-1", "uint32", "outside the range"),
    ],
)
def test_bad_text_is_refused(text, name, complaint):
    with pytest.raises(UsageError, match=complaint):
        parse_number(text, name)
