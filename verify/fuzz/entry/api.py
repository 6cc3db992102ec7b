"""`verify.check`: fuzz a function in the calling process."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from verify.base.collector import older_objects_frozen
from verify.device import Device, apart_from_the_caller, open_device
from verify.errors import UsageError
from verify.fuzz.entry.ahead import CompilingAhead
from verify.fuzz.entry.explore import Explorer
from verify.fuzz.examples.subject import RunSettings, Subject
from verify.fuzz.inputs.threads import torch_threads
from verify.fuzz.model.contract import Contract, make_contract
from verify.fuzz.schedule.job import Job
from verify.fuzz.store.folder import DEFAULT_FOLDER
from verify.results.kernels import KernelResult
from verify.run import Context


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    signature: str | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    target: str | None = None,
    out: str | Path | None = DEFAULT_FOLDER,
    **options: Any,
) -> KernelResult:
    """Fuzz `function` against `reference`. Either may be an `nn.Module`.

    Say what it takes with a `signature` such as `"m k, k n -> m n"`, with example calls in `like=[verify.Call(x)]`, or
    with a Hypothesis strategy of Calls in `inputs=`. The shapes, layouts and dtypes of example calls vary unless
    `keep=` holds them. The other options state its contract; see `docs/contracts.md`.
    `target` names the card, such as "sm_80". Failing cases are saved under `out` and run first next time; None saves
    nothing. A contract that cannot be right raises UsageError.
    """
    contract = make_contract(function, reference, signature, **options)
    return check_contract(contract, seed=seed, device=device, out=out, target=target)


def check_contract(
    contract: Contract,
    examples: int | None = None,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = DEFAULT_FOLDER,
    first_failure: bool = False,
    target: str | None = None,
) -> KernelResult:
    if type(seed) is not int:
        raise UsageError(f"seed must be a whole number, not {seed!r}")
    if examples is not None and examples < 1:
        raise UsageError(f"examples must be at least 1, not {examples}")
    settings = RunSettings(seed, examples, folder=out)
    return run_here(contract, open_device(device, target), settings, Job(first_failure=first_failure))


def run_here(contract: Contract, device: Device, settings: RunSettings, job: Job) -> KernelResult:
    with ready(device), older_objects_frozen():
        explorer = Explorer(Subject(contract, device, settings, Context()))
        with torch_threads(1), closing(CompilingAhead(explorer)) as ahead:
            while tasks := job.take(1):
                ahead.of(tasks[0], job.waiting)
                job.put(tasks, map(explorer.answer, tasks))
    return job.result()


@contextmanager
def ready(device: Device) -> Iterator[None]:
    """The caller's modes have no say in a check. Entering the CPU device once makes every later entry cheap."""
    with apart_from_the_caller(), device.activate(), torch.inference_mode(False), torch.enable_grad():
        yield
