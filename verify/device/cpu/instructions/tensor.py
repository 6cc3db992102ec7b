"""`mma` and `wgmma`: where their operands lie, in registers and in shared memory. A warp multiplies 16 rows."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from verify.device.cpu.instructions.dot import Term, accumulate, term
from verify.device.cpu.instructions.integer import Writer
from verify.device.cpu.native.addresses import shared_span, swizzled
from verify.device.cpu.native.ir import Value, Variable
from verify.device.cpu.native.routine import Leaf, Routine, Unsupported, type_width
from verify.device.cpu.native.state import LANES, Status

_ROWS = 16


class _Tile:
    """A matrix in the routine's stack, as lines of `length` elements."""

    def __init__(self, r: Routine, type_name: str, lines: int, length: int) -> None:
        self.r, self.type, self.length, self.count = r, type_name, length, lines * length
        self.bytes = type_width(type_name) // 8
        self.kind, self.per_register = f"i{8 * self.bytes}", max(1, 4 // self.bytes)
        self.bits, self.values, self.exponents = (r.allocate(self.count * size) for size in (self.bytes, 8, 4))

    def at(self, line: Value, position: Value | int = 0, lanes: int = 0) -> Variable:
        return Variable(self.bits + (line * self.length + position) * self.bytes, self.kind, lanes)

    def decode(self, scale: Value | int = 1) -> None:
        with self.r.count(self.count // _ROWS) as chunk:
            numbers = term((self.bits + chunk * (_ROWS * self.bytes)).load(self.kind, _ROWS), self.type)
            (self.values + chunk * (_ROWS * 8)).store(numbers.value * scale)
            (self.exponents + chunk * (_ROWS * 4)).store(numbers.exponent)

    def term(self, line: Value, position: Value | int, lanes: int = 0) -> Term:
        index = line * self.length + position
        return Term((self.values + index * 8).load("double", lanes), (self.exponents + index * 4).load("i32", lanes))

    @contextmanager
    def fragments(self, registers: list[Leaf], role: str) -> Iterator[list[tuple[Variable, Variable]]]:
        """Loops over registers and lanes, pairing each element held there with its place in the tile."""
        r, packed = self.r, self.per_register
        if len(registers) * packed * LANES > self.count or (registers[0].kind == "d") != (self.bytes == 8):
            raise Unsupported
        with r.count(len(registers)) as index:
            slot = r.pick(registers, index).slot
            with r.count(LANES) as lane:
                group, member, pairs = lane >> 2, lane & 3, []
                for part in range(packed):
                    if role == "a":
                        place = self.at(((index >> 1) * 4 + member) * packed + part, group + (index & 1) * 8)
                    elif role == "b":
                        place = self.at((index * 4 + member) * packed + part, group)
                    else:
                        element = index * packed + part
                        place = self.at((element >> 2) * 8 + member * 2 + (element & 1), group + (element & 2) * 4)
                    pairs.append((Variable(slot + (lane * packed + part) * self.bytes, self.kind), place))
                yield pairs

    def read_registers(self, registers: list[Leaf], role: str) -> None:
        with self.fragments(registers, role) as pairs:
            for held, place in pairs:
                place.set(held.get())

    def read_shared(self, descriptor: Value, first: Value | int, transposed: Value) -> None:
        """Follows a `wgmma` matrix descriptor. `first` is the first row, or column, of this warp."""
        r = self.r
        start, leading, stride = ((descriptor >> shift & 0x3FFF).to("i32") << 4 for shift in (0, 16, 32))
        mode = (descriptor >> 62).to("i32")
        plain = mode.eq(0)
        width_shift = plain.where(4, 8 - mode)  # the bytes in a row of the swizzle pattern
        width = width_shift.like(1) << width_shift
        r.fail_if(descriptor.has(7 << 49), Status.UNMODELLED)
        # Memory holds 16-byte runs along one axis, in groups of eight runs along the other.
        run = 16 // self.bytes
        for flipped in (False, True)[: 1 + (self.bytes == 2)]:
            along, across = (self.length, self.count // self.length)[:: 1 if flipped else -1]
            with r.when(transposed.eq(flipped)), r.count(across) as j, r.count(along // run) as chunk:
                if flipped:
                    byte = (chunk * run + first) * self.bytes
                    offset = (byte & width - 1) + (byte >> width_shift) * plain.where(stride, leading)
                    offset += (j & 7) * width + (j >> 3) * plain.where(leading, stride)
                else:
                    offset = (j & 7) * width + (j + first >> 3) * stride + chunk * plain.where(leading, 16)
                source = shared_span(r, swizzled(start + offset, width), 16)
                for i in range(run):
                    place = self.at(j, chunk * run + i) if flipped else self.at(chunk * run + i, j)
                    place.set((source + i * self.bytes).load(self.kind))


class _Product:
    def __init__(self, r: Routine) -> None:
        for modifier in ("sync", "aligned"):
            r.need(modifier)
        self.r = r
        _, self.columns, self.depth = map(int, re.findall(r"\d+", r.take_match(r"m(8|16|64)n\d+k\d+")))
        result, a, b = r.types[:3]
        self.a, self.b = _Tile(r, a, self.depth, _ROWS), _Tile(r, b, self.depth, self.columns)
        self.c = _Tile(r, result, self.columns, _ROWS)
        r.fail_if(r.mask.ne(-1), Status.UNMODELLED)

    def finish(self, keep: Value) -> None:
        """Multiplies the decoded tiles, adds the accumulator if `keep`, and writes the result's registers."""
        r, a, b, c = self.r, self.a, self.b, self.c
        saturate = bool(r.take("satfinite"))
        with r.count(self.columns) as n:
            column = c.at(n, lanes=_ROWS)
            start = term(keep.where(column.get(), 0), c.type)
            factors = lambda k: (a.term(k, 0, _ROWS), b.term(k, n))  # noqa: E731
            column.set(accumulate(start, factors, self.depth, a.type, c.type, saturate))
        with c.fragments(r.operands[0], "c") as pairs:
            for held, place in pairs:
                held.set(place.get())


def _mma(r: Routine) -> None:
    r.need("row")
    r.need("col")
    # Hopper has no fp8 `mma`: ptxas would write a sequence of its own.
    if r.types[0] != r.types[3] or r.types[1].startswith("e"):
        raise Unsupported
    product = _Product(r)
    for tile, registers, role in zip((product.a, product.b, product.c), r.operands[1:], "abc", strict=True):
        tile.read_registers(registers, role)
    product.a.decode()
    product.b.decode()
    product.finish(r.constant(1, "i1"))


def _wgmma(r: Routine) -> None:
    """The product is made at once. Waiting for it lets the other warps of the group make their share."""
    if step := r.take("fence", "commit_group", "wait_group"):
        r.modifiers.clear()
        r.finish(Status.YIELD if step == "wait_group" else Status.NEXT)
        return
    r.need("mma_async")
    product, lane = _Product(r), r.constant(0, "i32")
    result, a, (b,), (keep,), *rest = r.operands
    options = [leaf.word for (leaf,) in rest]
    signs = [sign.to("double", signed=True) for sign in options[:2]] or [1, 1]
    transposed = [r.constant(0, "i1")] * 2 + [option.ne(0) for option in options[2:]]
    if len(a) == 1:
        first_row = (r.warp["index"].get().to("i32") & 3) * _ROWS
        product.a.read_shared(a[0].read("i64", lane), first_row, transposed[-2])
    else:
        product.a.read_registers(a, "a")
    product.b.read_shared(b.read("i64", lane), 0, transposed[-1])
    product.c.read_registers(result, "c")
    product.a.decode(signs[0])
    product.b.decode(signs[1])
    product.finish(keep.read("i1", lane))


WRITERS: dict[str, Writer] = {"mma": _mma, "wgmma": _wgmma}
