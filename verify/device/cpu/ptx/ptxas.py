"""The changes that NVIDIA's assembler makes to a kernel's arithmetic: folded constants and fused multiplies."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from verify.device.cpu.ptx.syntax import Body, Instruction, Leaf, Operand, Register, block_local, blocks

_FLOAT = r"(\.ftz)?\.(f32|f64|f16|f16x2|bf16|bf16x2)"
_FUSIBLE_PRODUCT = re.compile("mul" + _FLOAT)
_FUSIBLE_SUM = re.compile("(?:add|sub)" + _FLOAT)
_APPROXIMATE = re.compile(r"(\w+)\.(?:approx|full)(\.ftz)?\.f32")
_FOLDS: dict[str, Callable[[float], float]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
}


def _fold(name: str, bits: int, flush: bool) -> int:
    def flushed(x: np.float32) -> np.float32:
        return x * np.float32(0) if flush and abs(x) < np.finfo(np.float32).tiny else x

    with np.errstate(all="ignore"):
        operand = flushed(np.uint32(bits & 0xFFFFFFFF).view(np.float32))
        return int(flushed(np.float32(_FOLDS[name](np.float64(operand)))).view(np.uint32))


def _expand_approximations(body: Body) -> Body:
    """Division becomes a multiplication that may fuse, and constants are folded with correct rounding."""
    instructions = [item for item in body if isinstance(item, Instruction)]
    assignments = Counter(register for instruction in instructions for register in instruction.writes())
    constants: dict[Leaf, int] = {}

    def constant(operand: Operand) -> int | None:
        return operand[0] if isinstance(operand[0], int) else constants.get(operand[0])

    expanded: Body = []
    for item in body:
        if isinstance(item, Instruction) and (match := _APPROXIMATE.fullmatch(item.opcode)):
            name, ftz, last = match[1], match[2] or "", constant(item.operands[-1])
            if name == "div" and last is not None:
                item = item.becomes(f"mul{ftz}.f32", *item.operands[:2], (_fold("rcp", last, bool(ftz)),))
            elif name == "div":
                factors = (Register("r"), Register("r"))
                expanded.append(item.becomes(item.opcode.replace("div", "factors"), factors, *item.operands[1:]))
                item = item.becomes(f"mul{ftz}.f32", item.operands[0], factors[:1], factors[1:])
            elif name in _FOLDS and last is not None:
                item = item.becomes("mov.b32", item.operands[0], (_fold(name, last, bool(ftz)),))
        if isinstance(item, Instruction) and _is_copy(item) and not item.guard:
            (target,), value = item.operands[0], constant(item.operands[1])
            if value is not None and isinstance(target, Register) and assignments[target] == 1:
                constants[target] = value
        expanded.append(item)
    return expanded


def _is_copy(instruction: Instruction) -> bool:
    return instruction.name == "mov" and [len(operand) for operand in instruction.operands] == [1, 1]


class _Fuser:
    """Fuses a `mul` into the sums that use it, if nothing else does. Works on one block."""

    def __init__(self, block: list[Instruction], local: set[Register]) -> None:
        self.block = block
        self.users: dict[Instruction, list[Instruction]] = defaultdict(list)
        self.escaping: set[Instruction] = set()
        latest: dict[Register, Instruction] = {}
        for instruction in block:
            written = instruction.writes()
            for register in instruction.reads() + (written if instruction.guard else []):
                if register in latest:
                    self.users[latest[register]].append(instruction)
            latest.update(dict.fromkeys(written, instruction))
        self.escaping = {instruction for register, instruction in latest.items() if register not in local}

    def _sums(self, source: Instruction, suffix: str, negated: bool) -> list[tuple[Instruction, int, bool]] | None:
        """Each sum that the result reaches, with its operand and whether negated; None if it goes anywhere else."""
        if source in self.escaping or source.guard:
            return None
        sums = []
        for user in self.users[source]:
            if _is_copy(user) or user.name == "neg":
                further = self._sums(user, suffix, negated != (user.name == "neg"))
                if further is None:
                    return None
                sums += further
            elif _FUSIBLE_SUM.fullmatch(user.opcode) and user.opcode[3:] == suffix and not user.guard:
                sums.append((user, user.operands.index(source.operands[0], 1), negated))
            else:
                return None
        return sums

    def replacements(self) -> dict[Instruction, list[Instruction]]:
        offers: dict[Instruction, dict[int, tuple[Instruction, bool]]] = defaultdict(dict)
        for product in self.block:
            if _FUSIBLE_PRODUCT.fullmatch(product.opcode):
                for total, operand, negated in self._sums(product, product.opcode[3:], False) or []:
                    offers[total][operand] = (product, negated)
        changes: dict[Instruction, list[Instruction]] = {}
        factors: dict[Instruction, list[Operand]] = {}
        for total, offered in offers.items():
            operand = min(offered)
            product, negated = offered[operand]
            if product not in factors:
                factors[product], copies = self._kept_factors(product)
                changes[product] = [*copies, product]
            subtracts = total.name == "sub"
            signs = ".negate_product" * (negated != (subtracts and operand == 2))
            signs += ".negate_addend" * (subtracts and operand == 1)
            opcode = f"fma.rn{signs}{total.opcode[3:]}"
            changes[total] = [total.becomes(opcode, total.operands[0], *factors[product], total.operands[3 - operand])]
        return changes

    @staticmethod
    def _kept_factors(product: Instruction) -> tuple[list[Operand], list[Instruction]]:
        """Copies of the factors, since their registers may be written again before the sum."""
        factors, copies = [], []
        for factor in product.operands[1:]:
            if isinstance(factor[0], Register):
                kept = (Register(factor[0].kind),)
                copies.append(product.becomes("mov.b64" if factor[0].kind == "d" else "mov.b32", kept, factor))
                factor = kept
            factors.append(factor)
        return factors, copies


def assemble(body: Body, fuse: bool) -> Body:
    body = _expand_approximations(body)
    if not fuse:
        return body
    local = block_local(body)
    changes: dict = {}
    for block in blocks(body):
        if any(_FUSIBLE_PRODUCT.fullmatch(instruction.opcode) for instruction in block):
            changes |= _Fuser(block, local).replacements()
    return [new for item in body for new in changes.get(item, [item])]
