"""A script that shows one finding with only torch, Triton and the user's file. All text enters it as literals."""

import base64
import math
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import torch

from verify.fuzz.checks.examiner import Report
from verify.fuzz.checks.problems import Problem
from verify.fuzz.findings.saved import Header
from verify.fuzz.inputs.dtypes import bits
from verify.fuzz.inputs.layouts import FAR, Layout, extent
from verify.loading import import_name, split_target

_WRITTEN_OUT = 64  # elements; a larger tensor is stored as compressed bytes
_SILENT_ON_A_GPU = ("out-of-bounds", "race", "tf32")


@cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_name("script.py.j2").read_text()
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["literal"] = _literal
    return environment.from_string(text)


def make_script(header: Header, report: Report, problem: Problem) -> str:
    case = report.case
    where, name = split_target(header.functions["function"])
    root, module = import_name(Path(where)) if where.endswith(".py") else ("", where)
    incoming = [None if data is None else _tensor(data, case.incoming) for data in report.outcome.incoming]
    return _template().render(
        problem=problem,
        judgement=problem.judgement,
        header=header,
        root=str(root),
        module=module,
        name="" if name.startswith("@") else name,
        inputs={name: _tensor(given.data, given.layout) for name, given in case.arguments.items()},
        wrt=[name for name, given in case.arguments.items() if given.requires_grad],
        inplace=[saved.name for saved in header.operands if saved.inplace],
        params={name: value for name, value in case.params.items() if name in header.params},
        unsaved=[name for name in case.params if name not in header.params],
        incoming=incoming,
        expected=report.expected,
        config=case.launching.config if report.chosen else None,
        tuning=case.launching.tuning,
        silent=problem.kind in _SILENT_ON_A_GPU or (problem.kind == "index-overflow" and problem.judgement is None),
    )


def _tensor(data: torch.Tensor, layout: Layout) -> str:
    """A call of the script's `tensor`."""
    strides, offset = layout.place(data.shape)
    if data.numel() <= _WRITTEN_OUT:
        values = _literal(data.flatten().tolist())
    else:
        values = repr(base64.b85encode(zlib.compress(bits(data).numpy().tobytes())))
    sparse = ", sparse=True" if layout.name in FAR else ""
    size = extent(data.shape, strides, offset)
    placement = f"shape={list(data.shape)}, strides={strides}, offset={offset}, storage={size}{sparse}"
    return f"tensor({values}, {data.dtype}, {placement})"


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_literal(item)}' for key, item in value.items())}}}"
    return repr(value)
