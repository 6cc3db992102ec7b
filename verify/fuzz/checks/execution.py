"""One run of the function on one example: forward, and backward if its results can be differentiated."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map

from verify.device import watch_launches
from verify.fuzz.checks.calling import flat_results
from verify.fuzz.checks.memory import Arena, Placed, snapshot
from verify.fuzz.checks.steering import Steering
from verify.fuzz.contract import Contract, Operand
from verify.fuzz.inputs.case import Case
from verify.fuzz.inputs.domain import Domain
from verify.fuzz.inputs.dtypes import FLOATS, differences, dtype_name
from verify.fuzz.inputs.values import Fill, make_values


@dataclass
class Outcome:
    """What a run left behind, copied to the CPU."""

    result: Any = None  # in the structure that the function gave it
    outputs: list[Any] = field(default_factory=list)
    after_forward: dict[str, torch.Tensor] = field(default_factory=dict)  # the in-place operands
    mutated: dict[str, torch.Tensor] = field(default_factory=dict)  # other operands that changed
    trespasses: list[str] = field(default_factory=list)  # writes to memory that is no tensor's
    incoming: list[torch.Tensor | None] = field(default_factory=list)  # the gradient given for each output
    incoming_mutated: bool = False
    gradients: dict[str, torch.Tensor | None] = field(default_factory=dict)
    custom_backward: bool = False  # the graph holds an autograd.Function
    launches: list[Any] = field(default_factory=list)
    error: Exception | None = None
    in_backward: bool = False

    def tensors(self) -> dict[str, torch.Tensor]:
        """Everything that the run computed, by the name that a message gives it."""
        named = {output_name(at, len(self.outputs)): output for at, output in enumerate(self.outputs)}
        named |= {f"the gradient of {name}": gradient for name, gradient in self.gradients.items()}
        return {name: tensor for name, tensor in named.items() if isinstance(tensor, torch.Tensor)}


def output_name(position: int, count: int) -> str:
    return "the output" if count == 1 else f"output {position}"


class _Tap(torch.autograd.Function):
    """Makes a tensor require a gradient without making it a leaf, so that it can still be written in place."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, placed: Placed, gradients: dict[str, Any], name: str) -> torch.Tensor:
        ctx.gradients, ctx.operand = gradients, name
        ctx.set_materialize_grads(False)
        return placed.tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients[ctx.operand] = gradient
        return None, None, None, None


def execute(contract: Contract, domain: Domain, case: Case, arena: Arena, steering: Steering) -> Outcome:
    """The caller has made the device active. Whatever the function raises is kept in the outcome."""
    outcome = Outcome()
    placed = {name: arena.place(name, argument.data, argument.layout) for name, argument in case.arguments.items()}
    incoming: list[Placed] = []
    try:
        with watch_launches() as outcome.launches, steering.applied(), warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            gradients: dict[str, Any] = {name: None for name, given in case.arguments.items() if given.requires_grad}
            anchor = torch.zeros((), requires_grad=True)
            tensors = [
                _Tap.apply(anchor, operand, gradients, name) if name in gradients else operand.tensor
                for name, operand in placed.items()
            ]
            with arena:
                result = contract.function(*tensors, **case.params)
            outputs = flat_results(result, tensors, domain)
            outcome.result = tree_map(_copied, tuple(outputs) if result is None else result)
            outcome.outputs = flat_results(outcome.result, tensors, domain)
            outcome.after_forward = {name: placed[name].contents() for name in placed if domain.operands[name].inplace}
            roots = [output for output in outputs if _differentiable(output)]
            outcome.custom_backward = _has_custom_backward(roots)
            # Without an autograd.Function a wrong gradient only warns, and ordinary values are enough to show it.
            if gradients and roots and (outcome.custom_backward or case.ordinary):
                outcome.in_backward = True
                incoming = _backward(outcome, outputs, case, arena)
                outcome.gradients = {name: _copied(gradient) for name, gradient in gradients.items()}
        if arena.device.type == "cuda":
            torch.cuda.synchronize()
    except Exception as error:
        outcome.error = error
        return outcome
    for name, operand in placed.items():
        if not domain.operands[name].inplace and differences(now := operand.contents(), operand.data).any():
            outcome.mutated[name] = now
        if operand.gaps_written():
            outcome.trespasses.append(f"memory between the elements of {name} was overwritten")
    outcome.trespasses += arena.breaches()
    outcome.incoming_mutated = any(differences(given.contents(), given.data).any() for given in incoming)
    return outcome


def _copied(value: Any) -> Any:
    return snapshot(value) if isinstance(value, torch.Tensor) else value


def _differentiable(output: Any) -> bool:
    """An operand that is handed back untouched by autograd has no `grad_fn` but that of the tap."""
    if not isinstance(output, torch.Tensor) or output.grad_fn is None or dtype_name(output.dtype) not in FLOATS:
        return False
    return not _is_tap(output.grad_fn)


def _is_tap(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is _Tap


def _backward(outcome: Outcome, outputs: list[Any], case: Case, arena: Arena) -> list[Placed]:
    roots, placed = [], []
    for position, output in enumerate(outputs):
        outcome.incoming.append(None)
        if _differentiable(output):
            fill = Fill(seed=case.seed + position)
            data = case.incoming.conform(
                make_values(fill, tuple(output.shape), dtype_name(output.dtype), Operand(), None)
            )
            outcome.incoming[position] = data
            roots.append(output)
            placed.append(arena.place("the incoming gradient", data, case.incoming))
    # The engine is called directly: torch.autograd.backward imports SymPy to compare the shapes, which takes seconds.
    with arena, torch.autograd.set_multithreading_enabled(False):
        torch.autograd.graph._engine_run_backward(
            tuple(roots),
            tuple(given.tensor for given in placed),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )
    return placed


def _has_custom_backward(outputs: list[torch.Tensor]) -> bool:
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction) and not _is_tap(node):
                return True
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False
