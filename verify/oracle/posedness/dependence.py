"""Which elements of a result depend on which elements of the inputs.

The plan is replayed on marks: tensors that are zero where an element is not marked and positive where it is. Each step
passes its operands' marks on to the elements that it computes from them. A term counts even if its factor is zero,
and an element that an index, a slice or a `where` leaves behind does not. Passing marks on is linear, so autograd
answers the opposite question: which inputs are read at all.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from verify.oracle.budget.noise import Sample
from verify.oracle.budget.replay_plan import Node, ReplayPlan
from verify.oracle.budget.replayer import Replay
from verify.oracle.tape import Ref, Slot, SlotMemory, Step, as_list, substitute
from verify.oracle.tape.rules import ALONG, MOVES, POINTWISE_KINDS, SCANS, OpKind, mixed_dims, named_arguments

Source = Callable[[Node, list[Any]], Tensor | None]  # marks operands' elements that a step does not define a result for

_STEERING = ("index", "indices", "mask", "condition")  # arguments that say where the other ones go
_MASKING = ("where", "masked_fill", "tril", "triu")


def dependents(
    plan: ReplayPlan,
    replay: Replay,
    marked: Mapping[Slot, Tensor],
    source: Source | None = None,
    sample: Sample | None = None,
    through_masks: bool = False,
) -> Tensor:
    """Flat, whether each element of the result depends on a marked one. A complex number is two elements.

    With `through_masks`, what a mask leaves behind counts as a term with a factor of zero.
    """
    marks = {
        slot: torch.complex(m.float(), m.float()) if slot.dtype.is_complex else m.float() for slot, m in marked.items()
    }
    result = _trace(replay, marks, source, sample, through_masks).read(plan.result)
    return (torch.view_as_real(result) if result.is_complex() else result).reshape(-1) != 0


def unread(plan: ReplayPlan, results: Sequence[Ref], inputs: Sequence[Slot]) -> dict[Slot, Tensor]:
    """The elements of `inputs` on which none of `results` depends. The plan must be real, and lead to all of them."""
    with torch.enable_grad():
        replay = Replay(plan)
        leaves = {slot: _unmarked(slot, replay.truth.device).requires_grad_() for slot in inputs}
        memory = _trace(replay, leaves)
        total = sum((memory.read(ref).sum() for ref in results), torch.zeros((), requires_grad=True))
        reads = torch.autograd.grad(total, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return {slot: read == 0 for slot, read in zip(leaves, reads, strict=True)}


def _trace(
    replay: Replay,
    marks: Mapping[Slot, Tensor],
    source: Source | None = None,
    sample: Sample | None = None,
    through_masks: bool = False,
) -> SlotMemory:
    device = replay.truth.device
    memory = SlotMemory(lambda slot: marks[slot] if slot in marks else _unmarked(slot, device))

    def follow(node: Node, args: list[Any], kwargs: dict[str, Any], results: list[Any]) -> None:
        step = node.step
        arg_marks, kwarg_marks = step.arguments(memory.read)
        marked = _Marked(step, args, kwargs, arg_marks, kwarg_marks)
        made = [reduce(torch.add, marked.all_marks())] if through_masks and step.name in _MASKING else _pass_on(marked)
        if source is not None and (own := source(node, args)) is not None:
            more = _pass_on(_Marked(step, args, kwargs, [arg_marks[0] + own, *arg_marks[1:]], kwarg_marks))
            made = [made[0], more[0]] if "max" in step.name or "min" in step.name else more  # an extreme has a value
            made = made[-len(step.writes) :]
        for position, ref in enumerate(step.writes):
            if ref is not None:
                memory.write(step, ref, _fitted(made[position % len(made)].to(device), ref))
        memory.release(node.release)

    replay.run(sample, follow)
    return memory


def _unmarked(slot: Slot, device: torch.device) -> Tensor:
    return torch.zeros(slot.layout[0], dtype=torch.complex64 if slot.dtype.is_complex else torch.float32, device=device)


def _fitted(marks: Tensor, ref: Ref) -> Tensor:
    if marks.is_complex():
        parts = torch.view_as_real(marks).abs()  # conjugation has turned signs
        marks = torch.view_as_complex(parts) if ref.dtype.is_complex else parts.sum(-1)
    elif ref.dtype.is_complex:
        marks = torch.complex(marks, marks)
    fitted = marks.reshape(ref.shape) if marks.numel() == ref.shape.numel() else marks.expand(ref.shape)
    return fitted.clone(memory_format=torch.contiguous_format)


@dataclass
class _Marked:
    """A step with its operands' values, and their marks in the same places."""

    step: Step
    args: list[Any]
    kwargs: dict[str, Any]
    arg_marks: list[Any]
    kwarg_marks: dict[str, Any]

    def all_marks(self) -> list[Tensor]:
        found: list[Tensor] = []
        substitute([*self.arg_marks, *self.kwarg_marks.values()], Tensor, found.append)
        return [each.abs() if each.is_complex() else each for each in found]

    def named(self) -> dict[str, Any]:
        return named_arguments(self.step.op, self.args, self.kwargs)


def _pass_on(marked: _Marked) -> list[Tensor]:
    """The marks of each result, or one tensor for all of them. They need only broadcast to the results' shapes."""
    step, first = marked.step, marked.arg_marks[0]
    if step.kind is OpKind.CAST:
        return [first]
    if step.kind is OpKind.BITCAST:
        in_bytes = first.abs() if first.is_complex() else first
        return [in_bytes.repeat_interleave(step.reads[0].dtype.itemsize).view(-1, step.dtype.itemsize).sum(1)]
    if step.kind is OpKind.OPAQUE:
        return [_anywhere(marked.all_marks())]
    if step.name in ALONG and len(step.reads) == 1:
        return [_along(marked)]
    if step.name in ("mm", "bmm"):
        return [first.sum(-1, keepdim=True) + marked.arg_marks[1].sum(-2, keepdim=True)]
    if step.name.startswith("convolution"):
        return _convolved(marked)
    if step.kind is OpKind.FFT:
        return [marked.all_marks()[0].sum(list(marked.args[1]), keepdim=True)]
    if step.name in ("bucketize", "searchsorted") and len(step.reads) == 2:
        values, edges = marked.all_marks()[:: 1 if step.name == "bucketize" else -1]
        return [values + edges.sum()]
    if step.name == "complex":
        return [torch.complex(*torch.broadcast_tensors(*marked.arg_marks))]
    if step.name != "neg" and (step.name in MOVES or step.kind in (OpKind.SCATTER, OpKind.POOL)):
        return [_moved(marked)]
    if step.name in ("scatter_reduce", "index_reduce"):
        return [_scattered(marked)]
    if "max_pool" in step.name and not first.requires_grad:  # its derivative would reach only the largest
        return as_list(step.op(*marked.arg_marks))[:1]
    if step.kind in POINTWISE_KINDS or torch.Tag.pointwise in step.op.tags or step.name in ("max", "min", "hardtanh"):
        return [reduce(torch.add, marked.all_marks())]
    return [_anywhere(marked.all_marks())]


def _anywhere(marks: list[Tensor]) -> Tensor:
    return sum((each.sum() for each in marks), torch.zeros(()))


def _along(marked: _Marked) -> Tensor:
    marks, step = marked.all_marks()[0], marked.step
    dims = mixed_dims(step.op, marked.args, marked.kwargs, marks.dim())
    return marks.cumsum(dims[0]) if dims and step.name in SCANS else marks.sum(dims, keepdim=True)


def _convolved(marked: _Marked) -> list[Tensor]:
    op, marks = marked.step.op, marked.arg_marks
    ones = [torch.ones_like(each) if isinstance(each, Tensor) else each for each in marks]
    if marked.step.name == "convolution":
        by_weight = op(ones[0], marks[1], None, *ones[3:])
        # A kernel multiplies the padding by the weights too.
        return [op(marks[0], ones[1], *marks[2:]) + by_weight.sum(list(range(2, by_weight.dim())), keepdim=True)]
    by_gradient, by_operands = op(marks[0], *ones[1:]), op(ones[0], *marks[1:])
    made = [a if a is None or at == 2 else a + by_operands[at] for at, a in enumerate(by_gradient)]
    return [torch.zeros(()) if each is None else each for each in made]


def _moved(marked: _Marked) -> Tensor:
    """The op itself moves the marks, steered by the real indices and masks."""
    step, values = marked.step, marked.named()
    arguments = named_arguments(step.op, marked.arg_marks, marked.kwarg_marks)
    if "reduce" in arguments:
        return _scattered(marked)
    steering = {name: arguments[name] for name in _STEERING if _holds_tensor(arguments.get(name))}
    for name in steering:
        (arguments[name],) = substitute([values[name]], Tensor, torch.clone)  # autograd keeps them
    if "value" in arguments and not isinstance(arguments["value"], Tensor):
        arguments["value"] = 0
    moved = step.op(*[arguments.pop(name) for name in list(arguments)[: len(marked.args)]], **arguments)
    return reduce(torch.add, (_steered(marked, each, moved) for each in steering.values()), moved)


def _holds_tensor(value: Any) -> bool:
    return any(isinstance(each, Tensor) for each in as_list(value))


def _steered(marked: _Marked, marks: Any, moved: Tensor) -> Tensor:
    """Where the marks of an index or a mask go."""
    name, dim = marked.step.name, marked.named().get("dim", 0)
    if name in ("where", "masked_fill", "gather", "take"):
        return marks
    if name == "embedding":
        return marks.unsqueeze(-1)
    if name == "index_select" and moved.dim():
        return marks.view([-1 if each == dim % moved.dim() else 1 for each in range(moved.dim())])
    if name in ("scatter", "scatter_add", "scatter_reduce") and marks.dim():
        lines = marks.sum(dim, keepdim=True)
        if all(size in (1, whole) for size, whole in zip(lines.shape, moved.shape, strict=True)):
            return lines
    given = [(at, each) for at, each in enumerate(as_list(marks)) if each is not None]
    if name == "index" and all(each is None or each.dtype in (torch.int32, torch.int64) for each in marked.args[1]):
        joint = reduce(torch.add, (each for _, each in given))
        before = given[0][0] if given[-1][0] - given[0][0] == len(given) - 1 else 0
        return joint.view(*joint.shape, *[1] * (moved.dim() - before - joint.dim()))
    return _anywhere([each for _, each in given])


def _scattered(marked: _Marked) -> Tensor:
    """A scatter that reduces, however it does so."""
    base, dim, index_marks, source = marked.arg_marks[:4]
    index = marked.args[2].clone()
    if isinstance(source, Tensor):
        base = (base.index_add if marked.step.name == "index_reduce" else base.scatter_add)(dim, index, source)
    return base + _steered(marked, index_marks, base)
