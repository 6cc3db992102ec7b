"""`triton-verify known`: draft known deviations from a run that failed."""

import json
from pathlib import Path
from typing import Annotated

import typer

from verify.errors import UsageError


def known(run_file: Annotated[Path, typer.Argument(metavar="RUN.json")]) -> None:
    """Print a run's failed functions as known deviations, to review and pass to `ulp --known`."""
    from verify.functions.known import FORMAT, HASH_DIGITS
    from verify.results.run import load_run

    run = load_run(run_file)
    entries = [
        {
            "functions": [function.label],
            "libdevice": [run.environment.get("libdevice_sha256", "")[:HASH_DIGITS]],
            "kind": deviation.kind,
            "region": deviation.region,
            "ceiling": deviation.largest,
            "example": deviation.example.inputs,
            "cause": "Not yet explained.",
        }
        for function in run.functions
        for deviation in function.deviations
        if not deviation.known
    ]
    if not entries:
        raise UsageError(f"{run_file} holds no deviation that is not known already")
    print(f"format = {FORMAT}")
    for entry in entries:
        print("\n[[deviation]]")
        for key, value in entry.items():
            if value is not None:
                print(f"{key} = {json.dumps(value, ensure_ascii=False)}")  # these JSON values are TOML too
