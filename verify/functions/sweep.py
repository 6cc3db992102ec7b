"""All 2**32 inputs of a function with one 32-bit argument.

The device screens every block of inputs against float64 and returns counts and maxima. The host then judges in full,
against its own independent reference, the blocks that hold a maximum and every block with a fault that no known
deviation covers. So the device can clear a block, but only the host can fail one or name a worst case.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from verify.floats import FORMATS, dtype_named, ordinal
from verify.functions import sweep_kernel as kernel
from verify.functions.catalog import Overload
from verify.functions.judge import Fault, Judged, Kind, input_kinds
from verify.functions.launch import jit_expression, to_array
from verify.functions.references.reference import Reference
from verify.functions.subject import ReferenceMismatch, Subject
from verify.functions.tally import Tally

BLOCK: int = kernel.BLOCK.value
ALL_BLOCKS = np.arange(2**32 // BLOCK)
_BLOCKS_PER_LAUNCH = {"cuda": len(ALL_BLOCKS), "cpu": 1 << 7}
_BLOCKS_IN_MEMORY = 1 << 11  # when torch computes the results or the true values
_WORST_BLOCKS = 2
_FAILING_BLOCKS = 8  # enough to describe a failure; the device's counts serve for the rest

TorchFunction = Callable[..., torch.Tensor]


class _Target(NamedTuple):
    """The result's format and rules, as the kernel reads them. A precision of 0 asks for equality."""

    may_flush: bool
    precision: int = 0
    min_exponent: int = 0
    largest: float = 0.0
    last_place: int = 0
    cap_word: int = 0  # the high word of a float64 well past the range
    rounding: str = "rn"
    saturates: bool = False
    signed_zeros: bool = True


@dataclass
class Screening:
    """What the device found, one row for each block."""

    blocks: np.ndarray
    ends: tuple[np.ndarray, np.ndarray]  # each block's first and last input
    limits: np.ndarray  # the stricter end's; negative if absolute
    uniform: np.ndarray  # whether both ends have the same limit
    mixed: np.ndarray  # whether they differ in kind or in measure, so that the device cannot judge the block
    counts: np.ndarray
    figures: np.ndarray


def can_sweep(overload: Overload, reference: Reference | None) -> bool:
    on_device = reference is not None and bool(reference.fused or reference.on_tensors)
    return on_device and len(overload.args) == 1 and overload.input_bits == 32


def block_inputs(subject: Subject, block: int) -> np.ndarray:
    return (block * BLOCK + np.arange(BLOCK)).astype(np.uint32).view(subject.overload.args[0])


def screen(
    subject: Subject,
    blocks: np.ndarray = ALL_BLOCKS,
    progress: Callable[[str], None] = lambda text: None,
    peer: TorchFunction | None = None,
) -> Screening:
    """Run the fused kernel on the subject's results, or on those of torch's `peer`."""
    program, source = subject.program, subject.overload.args[0]
    first, last = ((blocks * BLOCK + offset).astype(np.uint32).view(source) for offset in (0, BLOCK - 1))
    (low, low_absolute), (high, high_absolute) = (subject.judge.bound.limits([end]) for end in (first, last))
    with np.errstate(over="ignore"):
        strictest = np.minimum(low, high).astype(np.float32)
    limits = np.where(high_absolute, -np.nextafter(strictest, np.float32(0)), strictest)
    kinds = input_kinds([last])
    mixed = (low_absolute != high_absolute) | (input_kinds([first]) != kinds)

    place = program.device.torch_device
    returns, on_tensors = getattr(torch, subject.overload.returns), subject.reference.on_tensors
    stride = _BLOCKS_PER_LAUNCH[program.device.kind]
    stride = min(stride, _BLOCKS_IN_MEMORY) if peer or on_tensors else stride
    reference = None if on_tensors else jit_expression(subject.reference.fused, 2)
    tables = (blocks.astype(np.int32), limits, kinds.astype(np.int32), _zero_results(subject))
    with program.device.activate():
        counts = torch.zeros((len(blocks), kernel.COUNTS.value // 4), dtype=torch.int64, device=place)
        figures = torch.zeros((len(blocks), kernel.FIGURES.value), dtype=torch.float32, device=place)
        on_device = [torch.from_numpy(table).to(place) for table in tables]
        results, values = (torch.zeros(1, dtype=dtype, device=place) for dtype in (returns, torch.float64))
        for start in range(0, len(blocks), stride):
            progress(f"{subject.overload.label} from the input with bits {int(blocks[start]) * BLOCK:#010x}")
            some = on_device[0][start : start + stride]
            if peer or on_tensors:
                bits = some[:, None] * BLOCK + torch.arange(BLOCK, dtype=torch.int32, device=place)
                x = bits.view(getattr(torch, source)).ravel()
                results = peer(x) if peer else results
                values = on_tensors(x.double()).contiguous() if on_tensors else values
            kernel.screen[(len(some),)](
                *(counts, figures, *on_device, results, values, start, int(peer is not None)),
                *(program.function, reference, getattr(tl, source), tl.constexpr(_target(subject))),
                num_warps=kernel.LANES.value // 32,
                **program.build.options,
            )
        found = to_array(counts).view(np.uint16), to_array(figures).astype(np.float64)
    return Screening(blocks, (first, last), limits, low == high, mixed, *found)


def _target(subject: Subject) -> _Target:
    fmt, reference, may_flush = FORMATS.get(subject.overload.returns), subject.reference, subject.judge.may_flush
    if fmt is None or fmt.bits == 64:
        return _Target(may_flush)
    last_place = int(ordinal(np.array([fmt.max], fmt.dtype))[0])
    cap_word = int(np.float64(3 * 2.0**fmt.max_exponent).view(np.int64) >> 32)
    rules = reference.rounding, reference.saturates, reference.signed_zeros
    return _Target(may_flush, fmt.precision, fmt.min_exponent, fmt.max, last_place, cap_word, *rules)


def _zero_results(subject: Subject) -> np.ndarray:
    zeros = [np.array([0, 1 << 31], np.uint32).view(dtype_named(subject.overload.args[0]))]
    judged = subject.judge(zeros, subject.program(zeros))
    bits = judged.result.view(f"u{judged.result.itemsize}").astype(np.int64)
    return np.where(judged.fault == Fault.NONE, bits, -1)


def sweep(
    subject: Subject,
    tally: Tally,
    take: Callable[[Judged], None],
    peer: TorchFunction | None,
    progress: Callable[[str], None],
    blocks: np.ndarray = ALL_BLOCKS,
) -> list[float]:
    """Count every input of `blocks` into `tally`; those that the host judges go through `take`.

    Returns torch's largest error, if the device is fast enough to sweep that too.
    """
    found = screen(subject, blocks, progress)
    left = np.ones(len(blocks), bool)  # blocks for which the device's counts stand
    cover = _cover(subject, found)

    def judge_in_full(row: int) -> None:
        if left[row]:
            progress(f"{subject.overload.label} from the input with bits {int(blocks[row]) * BLOCK:#010x}")
            judged = subject.run([block_inputs(subject, blocks[row])])
            _compare_references(subject, found, row, judged)
            take(judged)
            left[row] = False

    for row in _landmarks(found, cover):
        judge_in_full(row)
    for fault in (each for each in Fault if each):
        failing = 0
        for row in _furthest_first(found, cover.get((fault, None), [])):
            judge_in_full(row)
            failing += (fault, None) in tally.breaches
            if failing >= _FAILING_BLOCKS:
                break
    _count(tally, found, left, cover)
    if peer and subject.program.device.kind == "cuda":
        return [_finite(screen(subject, blocks, progress, peer).figures[~found.mixed, kernel.WORST].max())]
    return []


def _cover(subject: Subject, found: Screening) -> dict[tuple[Fault, Any], np.ndarray]:
    """The rows with each fault, by the known deviation that covers the whole block, or under None."""
    cover = {}
    breach = found.figures[:, kernel.WORST_BREACH]
    for fault in (each for each in Fault if each):
        open_rows = found.counts[:, kernel.FAULTS.start + fault] > 0
        for entry in subject.known:
            covered = open_rows & found.uniform & np.all([entry.covers([x], fault, breach) for x in found.ends], axis=0)
            if covered.any():
                cover[fault, entry] = np.flatnonzero(covered)
                open_rows &= ~covered
        if open_rows.any():
            cover[fault, None] = np.flatnonzero(open_rows)
    return cover


def _furthest_first(found: Screening, rows: Any) -> np.ndarray:
    rows = np.asarray(rows, int)
    return rows[np.argsort(-found.figures[rows, kernel.WORST_BREACH], kind="stable")]


def _landmarks(found: Screening, cover: dict[tuple[Fault, Any], np.ndarray]) -> Iterator[int]:
    """The rows that the device cannot judge, and those that hold a maximum or a known deviation's worst case."""
    yield from np.flatnonzero(found.mixed)
    worst = np.where(found.mixed, 0, found.figures[:, kernel.WORST])
    yield from (row for row in np.argsort(-worst, kind="stable")[:_WORST_BLOCKS] if worst[row] > 0)
    subnormal = np.where(found.mixed, 0, found.figures[:, kernel.WORST_SUBNORMAL])
    if subnormal.any():
        yield int(subnormal.argmax())
    yield from (_furthest_first(found, rows)[0] for (_, entry), rows in cover.items() if entry)


def _compare_references(subject: Subject, found: Screening, row: int, judged: Judged) -> None:
    """The device's reference must lead to the same largest error as the host's."""
    ours, theirs = judged.error[judged.kind == Kind.ORDINARY].max(initial=0), found.figures[row, kernel.WORST]
    comparable = not found.mixed[row] and _target(subject).precision and len(judged) == BLOCK and np.isfinite(theirs)
    if comparable and not np.isclose(ours, theirs, rtol=0.05, atol=1 / 16):
        raise ReferenceMismatch(
            f"from the input with bits {int(found.blocks[row]) * BLOCK:#010x}, the largest error is {theirs:.4g} ULP "
            f"against the device's float64 reference and {ours:.4g} against the host's"
        )


def _finite(values: Any) -> Any:
    return np.minimum(values, float(np.finfo(np.float32).max))


def _count(tally: Tally, found: Screening, left: np.ndarray, cover: dict[tuple[Fault, Any], np.ndarray]) -> None:
    totals = found.counts.sum(axis=0, dtype=np.int64) - found.counts[~left].sum(axis=0, dtype=np.int64)
    figures, kinds = _finite(found.figures[left]), totals[kernel.KINDS]
    tally.kinds += kinds
    tally.wrong += totals[kernel.WRONG]
    tally.histogram += totals[kernel.HISTOGRAM]
    tally.histogram[0] -= kinds[1:].sum()  # the kernel counts special values as errors of zero
    tally.correctly_rounded += int(kinds[Kind.ORDINARY] - totals[kernel.MISROUNDED])
    tally.error_sum += float(figures[:, kernel.ERROR_SUM].sum())
    tally.max_steps = max(tally.max_steps, figures[:, kernel.MAX_STEPS].max(initial=0))
    rows = np.flatnonzero(left & (found.counts[:, Kind.ORDINARY] > 0))
    limits = np.where(found.limits[rows] < 0, np.inf, found.limits[rows]).astype(np.float64)
    tally.add_binades(found.ends[0][rows], _finite(found.figures[rows, kernel.WORST]), limits)
    for key, rows in cover.items():
        rows = rows[left[rows]]
        if len(rows) and key in tally.breaches:
            count = int(found.counts[rows, kernel.FAULTS.start + key[0]].sum())
            tally.breaches[key].extend([np.concatenate([end[rows] for end in found.ends])], count)
