"""From a contract to its domains: one for a signature, or one for each of the user's own calls.

There are two steps. A `Draft` holds what the signature or the call tells by itself, and what is inferred from the
call. `_assemble` then lays the contract's declarations over the draft, and checks the whole.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any, TypeVar

import torch

from verify.errors import UsageError
from verify.fuzz.inputs import validation
from verify.fuzz.inputs.asking import Asker, Shapes, Unsure
from verify.fuzz.inputs.domain import Domain, Given, argument_names
from verify.fuzz.inputs.dtypes import (
    DIFFERENTIABLE,
    DTYPES,
    FLOATS,
    PACKED,
    SCALES,
    dtype_name,
    dtype_names,
    plain_copy,
)
from verify.fuzz.inputs.integers import data_range, integer_role
from verify.fuzz.inputs.layouts import CONTIGUOUS, GIVEN, LAYOUTS, Layout
from verify.fuzz.inputs.modules import ModuleState, module_state
from verify.fuzz.inputs.roles import derived_by_the_caller, float_dtypes, float_role
from verify.fuzz.inputs.shapes import MAX_ELEMENTS, project, smallest_sizes
from verify.fuzz.inputs.threads import torch_threads
from verify.fuzz.inputs.ties import PRIMES, Ties, output_axes, with_integers
from verify.fuzz.model.call import Blank, Call, leaves, map_leaves
from verify.fuzz.model.contract import DEFAULT_DTYPES, Contract, Depends, Dim, Operand, stated_fields
from verify.fuzz.model.signature import (
    ANY_RANK,
    Signature,
    batch_names,
    dimension_names,
    expand,
    fixed_axes,
    names_in,
    parse_signature,
    shape_of,
    size_of,
)
from verify.fuzz.model.space import nearest_size

Term = TypeVar("Term", Dim, Operand)

_SCALED_ELEMENTS = 2**21
_ON_VALUES = ("min", "max", "below", "offsets", "prepare")  # any of them replaces all that a sample suggests


@dataclass(frozen=True)
class Draft:
    """What holds for the arguments unless the contract says otherwise."""

    signature: Signature  # has axes for every tensor
    blanks: Call
    given: Mapping[str, Given] = field(default_factory=dict)  # empty for a signature with no call
    operands: Mapping[str, Operand] = field(default_factory=dict)  # for each of the given
    doubts: tuple[str, ...] = ()
    dims: Mapping[str, Dim] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()  # by default the call's own
    sized: Mapping[str, str] = field(default_factory=dict)
    any_layout: Collection[str] = ()  # the given tensors whose layouts vary
    why_fixed: str = ""


def domains_of(contract: Contract) -> list[Domain]:
    """None for a strategy, each of whose calls has its own. Raises UsageError for a contract that cannot be right."""
    validation.check_options(contract)
    for role in ("function", "reference"):
        if getattr(contract, role) is not None:
            validation.check_callable(role, getattr(contract, role))
    state = module_state(contract)
    signature = None if contract.signature is None else parse_signature(contract.signature)
    validation.check_keep(
        contract, [*state.given, *(name for call in contract.like or () for name in _leaves(contract, call))]
    )
    if signature is None or contract.like:
        domains = [domain_of_call(contract, call, state, signature, contract.infers) for call in contract.like or ()]
        known = list(dict.fromkeys(name for domain in domains for name in domain.dims))
        validation.require_known("dims", contract.dims.keys() - {ANY_RANK}, known, "the dimensions")
        return domains
    return [_assemble(contract, _draft_of_signature(contract, signature), state)]


def domain_of(contract: Contract) -> Domain:
    return domains_of(contract)[0]


def _names(contract: Contract, count: int) -> list[str]:
    named = (argument_names(each)[:count] for each in (contract.function, contract.reference) if each is not None)
    return next((names for names in named if len(names) == count), [f"arg{position}" for position in range(count)])


def _leaves(contract: Contract, call: Call) -> dict[str, Any]:
    return leaves(call, _names(contract, len(call.args)))


def domain_of_call(
    contract: Contract, call: Call, state: ModuleState, signature: Signature | None = None, infers: bool = False
) -> Domain:
    draft = _draft_of_call(contract, call, signature)
    if not draft.given and not state.given:
        raise UsageError(f"a call of {contract.name} holds no tensor: {call!r:.200}")
    if infers:
        with torch_threads(1):
            draft = _inferred(contract, draft, state)
    if signature is None and len(contract.like or ()) > 1:  # one call may lack a dimension that another has
        contract = replace(contract, dims={name: dim for name, dim in contract.dims.items() if name in draft.dims})
    domain = _assemble(contract, draft, state)
    return replace(
        domain,
        own_sizes=_own_sizes(contract, domain),
        own_dtype=_main_dtype(draft.given) or domain.dtypes[0],
        inferred=infers and signature is None,
        gradients_promised=any(each.requires_grad for each in draft.given.values()),
    )


def _inferred(contract: Contract, draft: Draft, state: ModuleState) -> Draft:
    """The draft of a call, widened to all that its reference takes and its samples suggest."""
    others = [_leaves(contract, call) for call in contract.like or ()]
    held = [name for name in [*others[0], *draft.given, *state.given] if contract.holds(name)]
    held += [name for name, each in draft.given.items() if dtype_name(each.data.dtype) not in DTYPES]
    fixed = Signature(tuple(fixed_axes(each.data.shape) for each in draft.given.values()))
    bare = Contract(contract.function, contract.reference, None, contract.name, like=contract.like)
    # Only the names of the parameters matter here: what they depend on has yet to be found.
    bare = replace(bare, params=dict.fromkeys(contract.params), random=contract.random)
    asker = Asker(contract, _assemble(bare, replace(draft, signature=fixed), state), held)
    widened, shapes = _with_shapes(contract, draft, state, asker, others)
    if contract.signature is None and (name := derived_by_the_caller(asker, shapes)):
        why = f"only the function reads {name}, so nothing tells how that follows from the other values, which stay too"
        given = {name: replace(each, kept=True) for name, each in draft.given.items()}
        return replace(draft, given=given, why_fixed=f"{why}; compute it in the function that is checked")
    try:
        return _with_roles(contract, widened, state, asker, shapes, others)
    except Unsure as why:
        draft = replace(draft, why_fixed=f"{why}; a signature would vary them")
        return _with_roles(contract, draft, state, asker, asker.as_given, others)


def _with_roles(
    contract: Contract,
    draft: Draft,
    state: ModuleState,
    asker: Asker,
    shapes: Shapes,
    others: Sequence[Mapping[str, Any]],
) -> Draft:
    given, operands, dims = dict(draft.given), dict(draft.operands), dict(draft.dims)
    floats = [name for name, x in asker.tensors.items() if x.is_floating_point()]
    for name, own in asker.tensors.items():
        samples = [x for call in others if torch.is_tensor(x := call.get(name)) and x.dtype == own.dtype]
        samples = [own] if len(samples) < 2 else [x.detach().cpu() for x in samples]
        declared, resized = contract.operands.get(name), shapes.axes[name] != fixed_axes(own.shape)
        stated = declared is not None and any(getattr(declared, term) != getattr(Operand, term) for term in _ON_VALUES)
        role, kept = Operand(), given[name].kept and not resized
        if name in asker.held:
            role, kept = Operand(dtype=dtype_name(own.dtype)), True
        elif name in floats and not stated and declared != Operand():
            role = float_role(asker, shapes, name, samples, first=name == floats[0])
        elif name not in floats and not stated:
            if found := shapes.at and integer_role(asker, shapes, name, samples):
                role, kept = found.operand, False
                dims |= found.dims
            elif resized and own.numel() and own.dtype != torch.bool:
                role = data_range(samples)
        given[name], operands[name] = replace(given[name], kept=kept), replace(role, grad=operands[name].grad)
    main = _main_dtype(given)
    one_module = isinstance(contract.function, torch.nn.Module) and not state.given and bool(state.notes)
    any_dtype = main is not None and contract.dtypes is None and "dtypes" not in contract.keep and not one_module
    strided = any("stride" in name.lower() for name in others[0])  # an argument that says what the layout is
    any_layout = [name for name, each in given.items() if not (each.kept or strided or "layouts" in contract.keep)]
    dtypes = float_dtypes(asker, shapes, str(main)) if any_dtype else ()
    return replace(
        draft, given=given, operands=operands, dims=dims, dtypes=dtypes, sized=shapes.sized, any_layout=any_layout
    )


def _with_shapes(
    contract: Contract, draft: Draft, state: ModuleState, asker: Asker, calls: Sequence[Mapping[str, Any]]
) -> tuple[Draft, Shapes]:
    if contract.signature is not None:
        domain = _assemble(contract, draft, state)
        own = _own_sizes(contract, domain)
        small = project(domain, dict(zip(own, cycle(PRIMES), strict=False))) or own
        axes = {name: tuple(expand(domain.axes(name), own)) for name in draft.given}
        if resized := [name for name in asker.held if name in axes and axes[name] != asker.as_given.axes[name]]:
            raise UsageError(f"keep holds {resized[0]} as given, but the signature varies its shape")
        return draft, with_integers(asker, Shapes(axes, small, own), draft.signature.outputs)
    if "shapes" in contract.keep:
        return replace(draft, why_fixed="keep holds them"), asker.as_given
    ranks = {name: x.dim() for name, x in asker.tensors.items()}
    alike = [call for call in calls if {name: x.dim() for name, x in call.items() if torch.is_tensor(x)} == ranks]
    try:
        if contract.reference is None:
            raise Unsure("there is no reference to tell which others are valid")
        shapes = Ties(asker, alike).found()
        signature = Signature(tuple(shapes.axes.values()), output_axes(asker, shapes))
    except Unsure as why:
        return replace(draft, why_fixed=f"{why}; a signature would vary them"), asker.as_given
    return replace(draft, signature=signature, dims=shapes.dims), shapes


def _draft_of_signature(contract: Contract, signature: Signature) -> Draft:
    signature, doubts = _scaled_down(signature)
    return Draft(signature, Call(*map(Blank, _names(contract, len(signature.inputs)))), doubts=doubts)


def _draft_of_call(contract: Contract, call: Call, signature: Signature | None) -> Draft:
    """The call's own shapes, dtypes, layouts, integers and other arguments, but for what the contract varies."""
    names = _names(contract, len(call.args))
    tensors = {name: leaf for name, leaf in leaves(call, names).items() if isinstance(leaf, torch.Tensor)}
    blanks = map_leaves(call, lambda name, leaf: Blank(name) if name in tensors else leaf, names)
    if twice := [name for name in contract.params if name in names[: len(call.args)] or name in tensors]:
        raise UsageError(f"params names {twice[0]!r}, which the call already gives by position or as a tensor")
    axes = _fitted_axes(contract, signature, tensors)
    asks_for_gradients = any(tensor.requires_grad for tensor in tensors.values())
    given: dict[str, Given] = {}
    defaults = {}
    for position, (name, tensor) in enumerate(tensors.items()):
        if tensor.layout != torch.strided or tensor.is_meta:
            raise UsageError(f"{name} is a sparse or meta tensor, which cannot be an operand")
        declared, resized = contract.operands.get(name, Operand()), bool(signature and position < len(signature.inputs))
        bounded = (declared.below, declared.offsets, declared.min, declared.max) != (None,) * 4 or declared.unique
        is_float = dtype_name(tensor.dtype) in (*FLOATS, SCALES, PACKED)
        resized &= axes[position] != fixed_axes(tensor.shape)
        if resized:
            dtype_names(tensor.dtype)
        alias = next((other for other in given if tensors[other] is tensor), "")
        data = plain_copy(tensor)
        given[name] = Given(data, Layout.of(tensor), not (is_float or bounded or resized), tensor.requires_grad, alias)
        defaults[name] = Operand(grad=tensor.requires_grad or not asks_for_gradients)
        if resized and not is_float and not bounded and data.numel():
            defaults[name] = replace(defaults[name], min=int(data.long().min()), max=int(data.long().max()))
    return Draft(Signature(axes, signature.outputs if signature else ()), blanks, given, defaults)


def _fitted_axes(
    contract: Contract, signature: Signature | None, tensors: Mapping[str, torch.Tensor]
) -> tuple[tuple[str, ...], ...]:
    """The signature describes the call's first tensors. Any others keep their shapes."""
    declared = signature.inputs if signature else ()
    if len(declared) > len(tensors):
        raise UsageError(
            f"the signature {contract.signature!r} has {len(declared)} operands, but the example call has only "
            f"{len(tensors)} tensor(s)"
        )
    return (*declared, *(fixed_axes(tensor.shape) for tensor in list(tensors.values())[len(declared) :]))


def sizes_of(domain: Domain, shapes: Mapping[str, Sequence[int]]) -> dict[str, int] | None:
    """The sizes of the dimensions in which these operands have these shapes, or None if there are none."""
    sizes = _solved(domain, shapes)
    return sizes if all(shape_of(domain.axes(x), sizes) == tuple(shape) for x, shape in shapes.items()) else None


def _solved(domain: Domain, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    ranks = [len(shape) - len(domain.axes(name)) + 1 for name, shape in shapes.items() if ANY_RANK in domain.axes(name)]
    sizes = dict.fromkeys(batch_names(ranks[0] if ranks else 0), -1)
    pairs = [
        pair for name, shape in shapes.items() for pair in zip(expand(domain.axes(name), sizes), shape, strict=False)
    ]
    for axis, size in sorted(pairs, key=lambda pair: (not pair[0].isidentifier(), len(names_in(pair[0])))):
        if unknown := [name for name in dict.fromkeys(names_in(axis)) if sizes.get(name, -1) < 0]:
            sizes |= dict.fromkeys(unknown, 1)
            # Sizes grow with each dimension, as a rule. Where one does not, the shapes do not fit.
            sizes[unknown[0]] = bisect_left(range(2**31), size, key=lambda x: size_of(axis, sizes | {unknown[0]: x}))
    unused = [name for name in domain.dims if name not in sizes]  # such as a window, which only a parameter takes
    return sizes | {name: smallest_sizes(domain)[name] for name in unused}


def _own_sizes(contract: Contract, domain: Domain) -> dict[str, int]:
    """The sizes that the dimensions have in the example call."""
    if contract.signature is None and not domain.dims:
        return {}
    shapes = {name: given.data.shape for name, given in domain.given.items()}
    sizes, used = _solved(domain, shapes), dimension_names(domain.signature.inputs)
    for name, shape in shapes.items():
        if shape_of(domain.axes(name), sizes) != tuple(shape):
            raise UsageError(
                f"{name} has the shape {list(shape)} in the example call, which does not fit "
                f"{' '.join(domain.axes(name))!r} in the signature {contract.signature!r}"
            )
    for name, dim in domain.dims.items():
        if nearest_size(dim, sizes[name], sizes) != sizes[name] and name in used:
            raise UsageError(f"{name} is {sizes[name]} in the example call, which dims[{name!r}] does not allow")
    return sizes


def _assemble(contract: Contract, draft: Draft, state: ModuleState) -> Domain:
    signature, blanks, given = draft.signature, draft.blanks, draft.given
    names = [leaf.operand for leaf in leaves(blanks).values() if isinstance(leaf, Blank)]
    if twice := [name for name in names if name in state.given]:
        raise UsageError(f"{twice[0]} names both an argument of forward and a parameter or buffer; rename one")
    main = _main_dtype(given) if given else None
    dtypes = dtype_names(contract.dtypes) if contract.dtypes is not None else draft.dtypes
    dtypes = dtypes or ((main,) if main else DEFAULT_DTYPES)
    # Tensors in the main dtype follow the dtype of the example. Others, such as float32 scales, keep their own.
    follows = dict.fromkeys(given, main) | dict.fromkeys(state.given, main or _main_dtype(state.given))
    given, defaults = {**given, **state.given}, {**draft.operands, **state.operands}
    operands = {name: contract.operands.get(name, Operand()) for name in [*names, *state.given]}
    for name, each in given.items():
        own = dtype_name(each.data.dtype)
        dtype = None if own == follows[name] and (own in DIFFERENTIABLE or not each.kept) else own
        layouts: list[str] | None = [each.layout.name]
        if name in draft.any_layout:  # the call's own is the plainest
            layouts = [GIVEN, *LAYOUTS] if each.layout.name == GIVEN else None
        default = replace(defaults[name], dtype=defaults[name].dtype or dtype, layouts=layouts)
        operands[name] = _overlaid(default, operands[name])
    signature = replace(
        signature, inputs=(*signature.inputs, *(fixed_axes(x.data.shape) for x in state.given.values()))
    )
    if draft.why_fixed and (option := next((x for x in ("dims", "sizes") if getattr(contract, x)), "")):
        raise UsageError(f"{option} names dimensions, but the shapes stay as given: {draft.why_fixed}")
    declared = {**contract.dims, **{name: _overlaid(dim, contract.dims.get(name)) for name, dim in draft.dims.items()}}
    dims = validation.ordered_dims(signature, declared, operands, contract.params)
    for name, operand in operands.items():
        kept = name in given and given[name].kept
        checked = validation.checked_operand(
            f"operands[{name!r}]", replace(operand, dtype=None) if kept else operand, dims
        )
        operands[name] = replace(checked, dtype=operand.dtype and (str(operand.dtype),)) if kept else checked
    as_given = names and names[0] in given and not draft.any_layout
    incoming = _overlaid(Operand(layouts=[CONTIGUOUS] if as_given else None), contract.incoming)
    domain = Domain(
        signature,
        dtypes,
        dims,
        validation.ranks_of(signature, contract.dims),
        operands,
        contract.params,
        blanks,
        tuple(_names(contract, len(blanks.args))),
        validation.checked_operand("incoming", incoming, dims),
        given,
        state.names,
        random=contract.random,
        reference_takes_seed=not (
            contract.random
            and contract.reference
            and validation.refusal(contract.reference, (), [contract.random], True)
        ),
        doubts=draft.doubts,
        sized=draft.sized,
        why_fixed=draft.why_fixed,
    )
    _check_names(contract, domain)
    return domain


def _check_names(contract: Contract, domain: Domain) -> None:
    validation.check_arguments(contract, domain)
    # One call may leave out a tensor that another has.
    others = [name for call in contract.like or () for name in _leaves(contract, call)]
    if contract.inputs is None:
        unknown = [name for name in contract.operands if name not in others]
        validation.require_known("operands", unknown, list(domain.operands), "the operands")
    for name, value in contract.params.items():
        if isinstance(value, Depends):
            known = [*domain.dims, *domain.operands]
            validation.require_known(f"params[{name!r}]", argument_names(value.function), known, "the choices")
    validation.check_relations(domain)
    validation.check_dimensions(contract, domain)


def _main_dtype(given: Mapping[str, Given]) -> str | None:
    """The first that is a usual float, or else the first of all."""
    dtypes = [dtype_name(each.data.dtype) for each in given.values()]
    return next((dtype for group in (DIFFERENTIABLE, FLOATS, dtypes) for dtype in dtypes if dtype in group), None)


def _overlaid(default: Term, declared: Term | None) -> Term:
    return default if declared is None else replace(default, **stated_fields(declared))


def _scaled_down(signature: Signature) -> tuple[Signature, tuple[str, ...]]:
    """A signature whose numbers alone are past the limit, with its leading numbers made smaller, and a line on that.

    A failure at the smaller size is still worth knowing, but there can be no pass.
    """
    numbers = [[int(axis) for axis in axes if axis.isdecimal()] for axes in (*signature.inputs, *signature.outputs)]
    if max(map(math.prod, numbers)) <= MAX_ELEMENTS:
        return signature, ()
    smaller = {number: number for sizes in numbers for number in sizes}
    while (
        math.prod(largest := max(([smaller[n] for n in sizes] for sizes in numbers), key=math.prod)) > _SCALED_ELEMENTS
    ):
        sizes = next(sizes for sizes in numbers if [smaller[n] for n in sizes] == largest)
        number = next((n for n in sizes if smaller[n] > 4), max(sizes, key=smaller.__getitem__))
        smaller[number] = -(-smaller[number] // 2)

    def scaled(operands: Sequence[Sequence[str]]) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(str(smaller[int(axis)]) if axis.isdecimal() else axis for axis in axes) for axes in operands)

    changes = ", ".join(f"{new:,} for {old:,}" for old, new in smaller.items() if new != old)
    doubt = f"the signature's own sizes are past the limit of {MAX_ELEMENTS:,} elements a tensor; it ran with {changes}"
    return Signature(scaled(signature.inputs), scaled(signature.outputs)), (doubt,)
