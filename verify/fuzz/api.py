"""`verify.check`: fuzz a function in the calling process."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from verify.device import open_device
from verify.errors import UsageError
from verify.fuzz.campaign import Campaign, Settings
from verify.fuzz.contract import Contract, make_contract
from verify.fuzz.findings.store import DEFAULT_FOLDER
from verify.results.kernels import KernelResult
from verify.run import Context


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any] | None,
    signature: str,
    *,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = DEFAULT_FOLDER,
    **options: Any,
) -> KernelResult:
    """Fuzz `function` against `reference` on inputs of the shapes in `signature`, such as `"m k, k n -> m n"`.

    The options state the function's contract: `dtypes`, `examples`, `dims`, `operands`, `params`, `tolerance`,
    `waive`, `accept`, `gradients`, `baselines` and `name`; see `docs/fuzzing.md`. Failing cases are saved under
    `out` and run first next time; None saves nothing. A contract that cannot be right raises UsageError.
    """
    return check_contract(make_contract(function, reference, signature, **options), seed=seed, device=device, out=out)


def check_contract(
    contract: Contract,
    examples: int | None = None,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = DEFAULT_FOLDER,
    first_failure: bool = False,
) -> KernelResult:
    if type(seed) is not int:
        raise UsageError(f"seed must be a whole number, not {seed!r}")
    if examples is not None and examples < 1:
        raise UsageError(f"examples must be at least 1, not {examples}")
    return Campaign(contract, open_device(device), Settings(seed, examples, out, first_failure), Context()).run()
