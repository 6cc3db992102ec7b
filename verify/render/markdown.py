"""A run as GitHub-flavoured Markdown, short enough at the top for a CI summary."""

import re
from collections.abc import Collection, Iterable, Sequence

from verify.render import words
from verify.render.text import one_line, printable
from verify.results.kernels import KernelResult
from verify.results.run import Run

_MOST_PROBLEMS = 50  # GitHub drops a summary of more than 1 MB; the tables still list every result
_LONGEST_OPEN_TABLE = 40
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
# Emphasis, code, links, cells and math, and what GitHub makes into a link, a mention or an emoji unasked.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#@&<>]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def render_markdown(run: Run) -> str:
    blocks = [
        f"# triton-verify: {words.HEADLINES[run.verdict].lower()}",
        f"**{words.tally(run)}**",
        escape(f"On {words.device(run)}; {words.versions(run)}."),
    ]
    if run.command:
        blocks.append(_fenced(run.command))
    if problems := words.problems(run):
        blocks += ["## Findings", *map(_problem, problems[:_MOST_PROBLEMS])]
        if rest := problems[_MOST_PROBLEMS:]:
            blocks.append(f"And {len(rest):,} more, which the JSON and HTML reports hold.")
    if run.kernels:
        blocks += ["## Kernels", *_kernels(words.kernels(run))]
    if run.functions:
        blocks += ["## Functions", *_functions(run)]
    return "\n\n".join(blocks) + "\n"


def escape(text: str) -> str:
    """The text on one line, with nothing left that Markdown or HTML would act on."""
    return _ACTIVE.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), one_line(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    rule = ["--:" if index in right else "---" for index in range(len(header))]
    cells = [header, rule, *([escape(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"


def _problem(problem: words.Problem) -> str:
    title = f"### {problem.level}: {escape(problem.subject)}" + (f" ({escape(problem.kind)})" if problem.kind else "")
    # Each line is a list item that opens with our own words, so that no text of the user's starts a block.
    items = [("what", problem.message), *problem.details]
    lines = [f"- **{escape(label)}:** " + "<br>".join(map(escape, text.strip().split("\n"))) for label, text in items]
    return title + "\n\n" + "\n".join(lines)


def _kernels(kernels: list[KernelResult]) -> list[str]:
    blocks = [table(words.KERNEL_COLUMNS, map(words.kernel_row, kernels), right=(2, 4, 5))]
    errors = [
        (
            kernel.name,
            row.dtype,
            words.figure(row.max_ulp),
            words.figure(row.torch_max_ulp),
            ", ".join(f"{name} {words.figure(ulp)}" for name, ulp in row.baselines.items()),
        )
        for kernel in kernels
        for row in kernel.accuracy
        if row.max_ulp is not None
    ]
    if errors:
        by_dtype = table(("kernel", "dtype", "max ULP", "torch", "others"), errors, right=(2, 3))
        blocks += ["### Error by dtype", *_folded(words.plural(len(errors), "row"), len(errors), [by_dtype])]
    return blocks


def _functions(run: Run) -> list[str]:
    blocks = [table(words.FUNCTION_COLUMNS, map(words.function_row, run.functions), right=(2, 3, 4, 5))]
    if not all(function.exhaustive for function in run.functions):
        blocks.append(words.LOWER_BOUND)
    blocks = _folded(words.plural(len(run.functions), "function"), len(run.functions), blocks)
    if known := [(function.label, function.message) for function in run.functions if function.verdict == "known"]:
        summary = words.plural(len(known), "function")
        blocks += ["### Known deviations", *_folded(summary, len(known), [table(("function", "deviation"), known)])]
    return blocks


def _folded(summary: str, rows: int, blocks: list[str]) -> list[str]:
    return [f"<details><summary>{summary}</summary>", *blocks, "</details>"] if rows > _LONGEST_OPEN_TABLE else blocks
