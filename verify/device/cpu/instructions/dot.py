"""The arithmetic of Hopper's tensor cores, for one column of 16 rows."""

from collections.abc import Callable
from dataclasses import dataclass

from verify.device.cpu.instructions.formats import FORMATS, canonical, decode, encode, power_of_two
from verify.device.cpu.native.ir import Value

_NO_EXPONENT = -400  # a zero's, so that it never sets the alignment
_LEAST_ALIGNMENT = -133


@dataclass(frozen=True)
class Term:
    """A number as a double, and the exponent by which the hardware aligns it."""

    value: Value
    exponent: Value

    def __mul__(self, other: "Term") -> "Term":
        return Term(self.value * other.value, self.exponent + other.exponent)


Factors = Callable[[Value], tuple[Term, Term]]  # the two operands at one position along the inner axis


def term(bits: Value, type_name: str) -> Term:
    if type_name not in FORMATS:
        return Term(bits.to("double", signed=type_name.startswith("s")), bits.to("i32").like(0))
    value = decode(bits, type_name).to("double")
    bias = FORMATS[type_name].bias
    exponent = ((value.bits() >> 52 & 2047).to("i32") - 1023).clamp(1 - bias, bias + 1)
    return Term(value, value.eq(0).where(_NO_EXPONENT, exponent))


def fused_in_order(start: Term, factors: Factors, depth: int) -> Value:
    """float64 takes one fused multiply-add a product. So can integers, whose sums a double holds exactly."""
    code = start.value.code
    total = code.variable(start.value)
    with code.count(depth) as k:
        a, b = factors(k)
        total.set(a.value.apply("fma", b.value, total.get()))
    return total.get()


def aligned_and_truncated(start: Term, factors: Factors, depth: int, fraction_bits: int) -> Value:
    """Aligns the products and the accumulator to the largest exponent, truncates each, and adds them exactly."""
    code = start.value.code
    largest = code.variable(start.exponent.apply("smax", _LEAST_ALIGNMENT))
    with code.count(depth) as k:
        a, b = factors(k)
        largest.set(largest.get().apply("smax", (a * b).exponent))
    scale = power_of_two(fraction_bits - largest.get(), "double")
    total = code.variable((start.value * scale).apply("trunc") + 0)
    with code.count(depth) as k:
        a, b = factors(k)
        total.add(((a * b).value * scale).apply("trunc"))
    return total.get() * power_of_two(largest.get() - fraction_bits, "double")


def accumulate(start: Term, factors: Factors, depth: int, operands: str, result: str, saturate: bool) -> Value:
    """The bits of the result. Except in float64 a zero is always +0, even after an underflow."""
    if result == "f64":
        return fused_in_order(start, factors, depth).bits()
    if result == "s32":
        total = fused_in_order(start, factors, depth).to("i64", signed=True)
        return (total.clamp(-(1 << 31), (1 << 31) - 1) if saturate else total).to("i32")
    is_fp8 = FORMATS[operands].width == 8
    total = aligned_and_truncated(start, factors, depth, 13 if is_fp8 else 25)
    if result == "f16":
        bits = encode(total, "f16")
        return bits.eq(0x8000).where(0, bits).to("i16")
    nearest = total.to("float")
    truncated = (nearest.bits() - (abs(nearest.to("double")) > abs(total)).to("i32")).view("float")
    truncated = (truncated.bits() & -1024).view("float") if is_fp8 else truncated
    return canonical((abs(total) >= 2.0**128).where(total.to("float"), truncated) + 0).bits()
