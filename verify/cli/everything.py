"""`triton-verify all`."""

from typing import Annotated

import typer

from verify.cli.execute import execute
from verify.cli.options import Options, TimeOption, shared_options


@shared_options
def everything(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="Files or folders with @verify.kernel.")],
    dtype: Annotated[list[str] | None, typer.Option(metavar="D", help="Only this dtype; may be repeated.")] = None,
    examples: Annotated[int | None, typer.Option(min=1, metavar="N", help="Examples for each kernel.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, metavar="N", help="Inputs for each sampled function.")] = None,
    time: TimeOption = None,
    *,
    options: Options,
) -> None:
    """Run `ulp` and `fuzz` as one job with one report."""
    planners = {
        "verify.fuzz.plan:plan": {"paths": paths, "dtypes": dtype, "examples": examples},
        "verify.functions.plan:plan": {"dtypes": dtype, "samples": samples},
    }
    execute(options, planners, seconds=time)
