"""The ULP report as work units: one for each overload."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from triton.errors import TritonError

from verify.device import open_device
from verify.device.faults import DeviceFault, NotModelled
from verify.errors import UsageError
from verify.floats import dtype_named
from verify.functions.catalog import Overload, catalog, describe_types, dtype_called, overloads_of
from verify.functions.measure import DEFAULT_SAMPLES, measure
from verify.functions.references import reference_for
from verify.functions.settings import Settings, check_request, is_users, subject_for
from verify.functions.sweep import can_sweep
from verify.loading import split_target
from verify.results.functions import FunctionResult
from verify.run import Context, Unit

_MPMATH_SAMPLES = 1 << 12  # for a reference that is evaluated one input at a time
_SWEEP_SECONDS = {"cuda": 2.0, "cpu": 200.0}


def plan(
    *,
    device: str,
    seed: int,
    names: Sequence[str] = (),
    dtypes: Sequence[str] | None = None,
    exhaustive: bool | None = None,
    **options: Any,
) -> list[Unit]:
    """Units for the named functions, or for all. `exhaustive` is by default true on a GPU; see `Settings` for more."""
    settings = Settings(device, seed, exhaustive=device == "cuda" if exhaustive is None else exhaustive, **options)
    check_request(names, settings)
    wanted = [dtype_called(name) for text in dtypes or () for name in text.split(",")]
    chosen: dict[str, tuple[str, Overload, bool]] = {}
    for name in names or catalog():
        for overload, sweepable in (_users if is_users(name) else _listed)(name, wanted, settings, bool(names)):
            chosen[overload.label] = (name if is_users(name) else overload.name, overload, sweepable)
    if exhaustive and not any(sweepable or overload.input_bits <= 16 for _, overload, sweepable in chosen.values()):
        raise UsageError(
            "--exhaustive needs a function of one 32-bit argument, and for your own function a torch reference; "
            "for a closer look at others, raise --samples"
        )
    shared_files = [path for path in (settings.libdevice, settings.known) if path]
    return [
        Unit(
            label,
            f"{__name__}:run_unit",
            {"name": name, "args": list(overload.args), "settings": asdict(settings)},
            files=(*shared_files, *(split_target(each)[0] for each in (name, settings.reference) if is_users(each))),
            gpu=device == "cuda",
            cost=_SWEEP_SECONDS[device] if sweepable and settings.exhaustive else 0.2,
        )
        for label, (name, overload, sweepable) in chosen.items()
    ]


def _listed(name: str, dtypes: list[str], settings: Settings, by_name: bool) -> list[tuple[Overload, bool]]:
    overloads = overloads_of(name)
    chosen = [each for each in overloads if not dtypes or not each.args or each.main_dtype in dtypes]
    if by_name and not chosen:
        raise UsageError(f"{overloads[0].name} does not take {' or '.join(dtypes)}; {describe_types(overloads)}")
    return [(each, can_sweep(each, reference_for(each))) for each in chosen]


def _users(name: str, dtypes: list[str], settings: Settings, by_name: bool) -> list[tuple[Overload, bool]]:
    device = open_device("auto" if settings.device == "cuda" else "cpu")  # a cluster's planner may have no GPU
    subjects = [subject_for(Context(), name, [dtype], settings, device) for dtype in dtypes or ["float32"]]
    for subject in filter(None, subjects):
        try:
            subject.program([np.ones(1, dtype_named(dtype)) for dtype in subject.overload.args])
        except TritonError as error:
            raise UsageError(
                f"{subject.overload.label} does not compile as a pointwise function: {_cause(error)}"
            ) from None
        except NotModelled:
            pass  # its unit reports it as unchecked
    return [(each.overload, can_sweep(each.overload, each.reference)) for each in subjects if each]


def _cause(error: BaseException) -> str:
    """The last line of the innermost error: Triton wraps one in another for each call, and quotes the source."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[-1]


def run_unit(context: Context, name: str, args: list[str], settings: dict[str, Any]) -> list[FunctionResult]:
    given = Settings(**settings)
    subject = subject_for(context, name, args, given, open_device(given.device))
    if subject is None:
        return [
            FunctionResult(name, args, "unchecked", message="this Triton has it, but triton-verify has no reference")
        ]
    one_at_a_time = given.reference and not subject.reference.on_tensors
    samples = given.samples or (_MPMATH_SAMPLES if one_at_a_time else DEFAULT_SAMPLES)
    try:
        return [
            measure(subject, seed=given.seed, samples=samples, exhaustive=given.exhaustive, progress=context.attempt)
        ]
    except DeviceFault as fault:
        verdict, message = "fail", str(fault)
    except (NotModelled, ArithmeticError) as error:
        verdict, message = "unchecked", str(error)
    except TritonError as error:
        verdict, message = "unchecked", f"it does not compile: {_cause(error)}"
    return [FunctionResult(name, args, verdict, message=message, seed=given.seed, ftz=given.ftz)]
