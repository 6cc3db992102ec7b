"""`triton-verify report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    files: Annotated[list[Path], typer.Argument(metavar="RUN.json", help="Saved runs.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write HTML, Markdown and JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the HTML page.")] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the joined runs as JSON.")] = None,
) -> None:
    """Show saved runs, and render them as HTML, Markdown or JUnit XML.

    Runs from one environment are joined into one report. The exit status is that of the runs.
    """
    from verify.cli.output import EXIT_STATUS, Destination
    from verify.results.run import join_runs, load_run

    runs = join_runs([load_run(file) for file in files])
    destination = Destination(out, {".html": html, ".md": markdown, ".xml": junit, ".json": json}, but=".json")
    for run in runs:
        destination.deliver(run)
    raise typer.Exit(next(status for verdict, status in EXIT_STATUS.items() if any(r.verdict == verdict for r in runs)))
