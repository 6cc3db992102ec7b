"""`topk` and an unstable `sort` do not say in which order equal values come, so the samples try other orders."""

from typing import Any

from torch import Tensor

from verify.fuzz.oracle.noise import Sample
from verify.fuzz.oracle.tape import Step


def leaves_ties_open(step: Step) -> bool:
    return step.name in ("sort", "topk") and not step.kwargs.get("stable") and len(step.reads[0].shape) > 0


def sorted_dim(step: Step) -> int:
    at = 2 if step.name == "topk" else 1
    return step.args[at] if len(step.args) > at else step.kwargs.get("dim", -1)


def break_ties(step: Step, args: list[Any], kwargs: dict[str, Any], sample: Sample) -> list[Tensor]:
    dim = sorted_dim(step)
    order = sample.shuffle(args[0].shape[dim])
    values, indices = step.op(args[0].index_select(dim, order), *args[1:], **kwargs)
    return [values, order[indices]]
