"""Carries out an idea for the operands, and asks the reference about it."""

from contextlib import suppress
from typing import Any

import torch

from verify.fuzz.checks.exploring import Answer, Idea, asked, followed
from verify.fuzz.inputs.dtypes import INTEGERS, dtype_name
from verify.fuzz.inputs.example import Example, refilled, with_dtype, with_raw
from verify.fuzz.inputs.values import Fill
from verify.fuzz.model.call import leaves
from verify.fuzz.model.contract import Operand
from verify.fuzz.running.runs import Runs

_ROUGHLY = 2**-7  # a sum in bfloat16 changes so much with its order


def applied(
    example: Example,
    dtype: str = "",
    planted: dict[str, list[float]] | None = None,
    times: dict[str, int] | None = None,
    frozen: bool = False,
    **idea: str,
) -> Example:
    example = followed(with_dtype(example, dtype) if dtype else example, **idea)  # type: ignore[arg-type]
    for name, terms in getattr(example.domain, "departure", {}).get("terms", {}).items():
        if terms.get("dtype") == ["int64"] and terms.get("min") is not None:  # large integers, too
            example = refilled(example, name, Fill("wide", seed=example.arguments[name].fill.seed))
        if terms.get("unique") is False:
            flat = example.arguments[name].raw.flatten()
            example = with_raw(example, name, flat[torch.arange(len(flat)) // 3].view(example.tensors[name].shape))
    for name, factor in (times or {}).items():
        example = with_raw(example, name, example.arguments[name].raw * factor)
        example = example.with_arguments(name, fill=Fill("wide", seed=example.seed))
    for at, (name, values) in enumerate((planted or {}).items()):
        old, generator = example.arguments[name], torch.Generator().manual_seed(example.seed + at)
        picks = torch.randint(2 * len(values), old.raw.shape, generator=generator)
        raw = torch.where(picks < len(values), torch.tensor(values, dtype=old.raw.dtype)[picks % len(values)], old.raw)
        example = with_raw(example, name, raw).with_arguments(name, fill=Fill("landmarks", seed=old.fill.seed))
    return example.with_arguments(requires_grad=False) if frozen else example


def answer_to(runs: Runs, idea: Idea) -> Answer | None:
    with suppress(Exception):
        return asked(runs, applied(runs.example, **idea))
    return None


def integer_operands(runs: Runs, free: list[str]) -> dict[str, Operand]:
    example = runs.example
    return {x: example.domain.operands[x] for x in free if dtype_name(example.tensors[x].dtype) in INTEGERS}


def arguments_of(example: Example) -> dict[str, Any]:
    return leaves(example.blanks, example.domain.positional) | example.params


def is_near(x: torch.Tensor, y: torch.Tensor) -> bool:
    x, y = (each.double().nan_to_num(0, 0, 0) for each in (x, y))
    return x.shape == y.shape and bool((x - y).norm() <= _ROUGHLY * y.norm())
