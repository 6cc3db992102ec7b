"""Work units for `triton-verify fuzz` and `replay`: one for each kernel or saved case."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from verify.device import open_device
from verify.errors import UsageError
from verify.fuzz.campaign import Campaign, Settings
from verify.fuzz.contract import DEFAULT_EXAMPLES, Contract, declared, make_contract
from verify.fuzz.findings.locating import located
from verify.fuzz.findings.saved import SavedCase, load_case
from verify.fuzz.findings.store import DEFAULT_FOLDER, kernel_folder
from verify.fuzz.inputs.domain import domain_of
from verify.fuzz.inputs.dtypes import DTYPES, dtype_names
from verify.fuzz.inputs.shapes import smallest_sizes
from verify.loading import find_name, import_file, split_target
from verify.results.kernels import KernelResult
from verify.run import Context, Unit

_DECLARES = re.compile(rb"verify\b[\s\S]*\bkernel\b")
_SECONDS_AN_EXAMPLE = 0.1


def plan(
    *,
    device: str,
    seed: int,
    paths: list[str],
    dtypes: list[str] | None = None,
    examples: int | None = None,
    reference: str | None = None,
    signature: str | None = None,
    strict: bool = False,
) -> list[Unit]:
    """A kernel that lacks every one of `dtypes` is left out; under `strict`, that is an error if it was named."""
    wanted = dtype_names(dtypes) if dtypes and strict else [dtype for dtype in dtypes or () if dtype in DTYPES]
    shared = {"reference": reference, "signature": signature, "examples": examples, "seed": seed, "device": device}
    units: dict[str, Unit] = {}
    with open_device("auto" if device == "cuda" else device).activate():  # a cluster's GPUs may all be elsewhere
        for file, name, named in (found for path in paths for found in _targets(path, reference, signature)):
            contract = _contract(file, name, reference, signature)
            domain = domain_of(contract)
            smallest_sizes(domain)
            own = [dtype for dtype in wanted if dtype in domain.dtypes or not contract.file]
            if dtypes and not own:
                if strict and named:
                    raise UsageError(f"{name} is declared for {', '.join(domain.dtypes)}, not {', '.join(dtypes)}")
                continue
            reference_file = split_target(reference or "")[0]
            units[f"{file}:{name}"] = Unit(
                f"{file}:{name}",
                f"{__name__}:fuzz_unit",
                {"file": file, "name": name, "dtypes": own, **shared},
                files=(file, reference_file) if reference_file.endswith(".py") else (file,),
                data=(str(kernel_folder(DEFAULT_FOLDER, contract, Context())),),
                gpu=device == "cuda",
                cost=(examples or contract.examples or DEFAULT_EXAMPLES) * _SECONDS_AN_EXAMPLE * len(domain.operands),
                timed=True,
                restartable=True,
            )
    return list(units.values())


def _targets(target: str, reference: str | None, signature: str | None) -> Iterator[tuple[str, str, bool]]:
    """Each kernel that `PATH` or `PATH:FUNCTION` stands for: its file, its name, and whether it was named."""
    path, name = split_target(target)
    if name:
        yield str(Path(path)), name, True
        return
    if reference or signature:
        raise UsageError(f"--reference and --signature go with one function: write {path}:FUNCTION")
    files = _declaring_files(Path(path)) if Path(path).is_dir() else [Path(path)]
    found = [(str(file), name, False) for file in files for name in declared(import_file(file))]
    if not found:
        raise UsageError(
            f"{path} declares no kernel; add @verify.kernel, or give PATH:FUNCTION with --reference and --signature"
        )
    yield from found


def _declaring_files(folder: Path) -> Iterator[Path]:
    """Other files are not imported: a script among them would run."""
    for path in sorted(folder.iterdir()):
        foreign = path.name.startswith(".") or path.is_symlink() or (path / "pyvenv.cfg").exists()
        if path.is_dir() and not foreign:
            yield from _declaring_files(path)
        elif path.suffix == ".py" and path.is_file() and _DECLARES.search(path.read_bytes()):
            yield path


def _contract(file: str | Path, name: str, reference: str | None, signature: str | None) -> Contract:
    module = import_file(file)
    contracts = declared(module)
    if name in contracts:
        contract: Contract | None = contracts[name]
    else:
        function = find_name(module, name)
        contract = next((each for each in contracts.values() if each.function is function), None)
    if contract is not None:
        if reference is None and signature is None:
            return contract
        return replace(
            contract,
            reference=located(reference) if reference else contract.reference,
            signature=signature or contract.signature,
            file="",
        )
    if reference is None or signature is None:
        raise UsageError(f"{name} has no @verify.kernel in {file}, so it needs both --reference and --signature")
    return make_contract(function, located(reference), signature, name=name)


def _here(locator: str | None, context: Context) -> str | None:
    where, name = split_target(locator or "")
    return f"{context.path(where)}:{name}" if name and where.endswith(".py") else locator


def fuzz_unit(
    context: Context,
    file: str,
    name: str,
    reference: str | None,
    signature: str | None,
    dtypes: list[str],
    examples: int | None,
    seed: int,
    device: str,
) -> list[KernelResult]:
    opened = open_device(device)
    with opened.activate():
        contract = _contract(context.path(file), name, _here(reference, context), signature)
    contract = replace(contract, dtypes=dtypes or contract.dtypes)
    return [Campaign(contract, opened, Settings(seed, examples, DEFAULT_FOLDER, isolated=True), context).run()]


def plan_replay(*, device: str, seed: int, file: str, function: str | None, reference: str | None) -> list[Unit]:
    with open_device("auto" if device == "cuda" else device).activate():
        _saved_contract(load_case(Path(file)), Context(), function=function, reference=reference)
    arguments = {"file": file, "function": function, "reference": reference, "device": device}
    return [Unit(file, f"{__name__}:replay_unit", arguments, files=(file,), gpu=device == "cuda", restartable=True)]


def replay_unit(
    context: Context, file: str, function: str | None, reference: str | None, device: str
) -> list[KernelResult]:
    opened, saved = open_device(device), load_case(context.path(file))
    with opened.activate():
        contract = _saved_contract(saved, context, function=function, reference=reference)
    campaign = Campaign(contract, opened, Settings(isolated=True), context)
    return [campaign.replay(saved.case(campaign.domain))]


def _saved_contract(saved: SavedCase, context: Context, **named: str | None) -> Contract:
    """The contract that a case was saved under, with any functions that the user names put in."""
    header = saved.header
    chosen = {role: located(str(_here(locator, context))) for role, locator in named.items() if locator}
    if header.declared_in:
        return replace(_contract(context.path(header.declared_in), header.kernel, None, None), **chosen)
    functions: dict[str, Any] = {}
    for role, locator in header.functions.items():
        if role not in chosen and not locator:
            raise UsageError(
                f"the {role} of {header.kernel} is a closure, which a file cannot name; "
                f"give --{role} PATH:FUNCTION, or call verify.check again, which runs saved cases first"
            )
        functions[role] = chosen.get(role) or located(str(_here(locator, context)))
    options = saved.options()
    contract = make_contract(
        functions["function"],
        functions.get("reference"),
        header.signature,
        accept=functions.get("accept"),
        **options | {"operands": {}},
    )
    names = domain_of(contract).operands
    return replace(contract, operands=dict(zip(names, options["operands"].values(), strict=True)))
