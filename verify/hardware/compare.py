"""One case on the GPU and on the CPU device, and where their bits differ. This runs in a worker process."""

import numpy as np
import torch

from verify.device import environment, open_device
from verify.errors import UsageError
from verify.hardware import launch
from verify.hardware.case import Case, Tensor
from verify.hardware.instructions import BLOCK, probe
from verify.hardware.recording import Entry, digest
from verify.hardware.survey import Comparison, last_line
from verify.run import Context, WorkerSpoiled


def describe_gpu(context: Context) -> dict[str, str]:
    if open_device("auto").kind != "cuda":
        raise UsageError("there is no NVIDIA GPU to compare with. Give a recording of one with --against.")
    return environment(open_device("cuda"))


def _bits(array: np.ndarray, index: int) -> str:
    if array.dtype.kind == "S":
        return repr(array[index].decode(errors="replace"))
    return f"{int(array.view(f'u{array.itemsize}')[index]):#0{2 + 2 * array.itemsize}x}"


def _difference(case: Case, gpu: list[np.ndarray], cpu: list[np.ndarray]) -> str:
    """Empty if there is none. Any NaN equals any NaN."""
    for number, (theirs, ours) in enumerate(zip(gpu, cpu, strict=True)):
        if theirs.shape != ours.shape:
            return f"the GPU gives {len(theirs):,} lines, and the CPU device {len(ours):,}"
        kind = f"u{theirs.itemsize}"
        unequal = theirs != ours if case.prints else theirs.view(kind) != ours.view(kind)
        if len(places := np.flatnonzero(unequal & ((theirs == theirs) | (ours == ours)))):
            first = int(places[0])
            where = f"element {first} of output {number}"
            if case.kernel == "instruction":
                operands = [x for n, x in enumerate(launch.inputs_of(case)) if n and f"${n}" in case.options["PTX"]]
                where = ", ".join(_bits(operand, first) for operand in operands)
            return (
                f"{len(places):,} of {len(theirs):,} differ; "
                f"at {where} the GPU gives {_bits(theirs, first)}, the CPU device {_bits(ours, first)}"
            )
    return ""


def _judged(case: Case, gpu: list[np.ndarray], cpu: list[np.ndarray], entries: list[Entry]) -> Comparison:
    difference = _difference(case, gpu, cpu)
    return Comparison(case, "different" if difference else "identical", difference, entries)


def _closer_look(context: Context, sweep: Case, gpu: np.ndarray, cpu: np.ndarray, entry: Entry) -> Comparison:
    """Names an input behind the first checksum that differs."""
    blocks, first = np.flatnonzero(gpu != cpu), sweep.arguments[1]
    assert isinstance(first, int)
    inputs = Tensor("uint32", (BLOCK,), "count", start=(first + int(blocks[0])) * BLOCK)
    block = with_gpu(context, probe(f"{sweep.name}, first differing block", sweep.options["PTX"], "uint32", inputs))
    detail = f"{len(blocks):,} of {len(gpu):,} blocks differ; in the first, {block.detail}"
    return Comparison(sweep, "different", detail, [entry, *block.entries])


def _unchecked(case: Case, place: str, error: Exception) -> Comparison:
    return Comparison(case, "unchecked", f"on {place}: {last_line(error)}")


def with_gpu(context: Context, case: Case) -> Comparison:
    try:
        gpu = launch.run(case, open_device("cuda"))
    except Exception as error:
        if "Block pointers have been removed" in str(error):
            return Comparison(case, "absent", "this version of Triton has no block pointers")
        try:
            torch.cuda.synchronize()
        except RuntimeError as fault:
            raise WorkerSpoiled(f"on the GPU: {fault}") from None
        return _unchecked(case, "the GPU", error)
    try:
        cpu = launch.run(case, open_device("cpu")).outputs
    except Exception as error:
        comparison = _unchecked(case, "the CPU device", error)
        comparison.entries.append(Entry.of(case, gpu.compiled, gpu.outputs, whole=True))
        return comparison
    same = [x.tobytes() for x in gpu.outputs] == [x.tobytes() for x in cpu]
    entry = Entry.of(case, gpu.compiled, gpu.outputs, whole=not same)
    if case.kernel == "sweep" and not same:
        return _closer_look(context, case, gpu.outputs[0], cpu[0], entry)
    return _judged(case, gpu.outputs, cpu, [entry])


def with_recording(context: Context, entry: Entry) -> Comparison:
    case = entry.case
    try:
        cpu = launch.replay(case, entry.compiled)
    except Exception as error:
        return _unchecked(case, "the CPU device", error)
    if digest(cpu) == entry.digest:
        return Comparison(case, "identical", entries=[entry])
    if not entry.outputs or case.prints:
        return Comparison(case, "different", "the digests of the outputs differ", [entry])
    gpu = [np.frombuffer(bytes.fromhex(text), ours.dtype) for text, ours in zip(entry.outputs, cpu, strict=True)]
    return _judged(case, gpu, cpu, [entry])
