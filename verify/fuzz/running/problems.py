"""What can be wrong with one example, and what a raised exception means."""

import dis
import errno
import re
import sysconfig
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton

from verify.base.libraries import is_in_a_library
from verify.base.lines import Line
from verify.compat.triton_errors import is_static_assert, lines_being_compiled
from verify.device.faults import CompilerRefusal, DeviceFault, NotModelled
from verify.device.steering import TooCostly
from verify.errors import UsageError, describe_harness_error, is_harness_error
from verify.fuzz.inputs.example import Example
from verify.fuzz.model.kinds import Kind, Severity
from verify.fuzz.model.observations import symptom_of
from verify.oracle.judgement import Judgement
from verify.results.kernels import Omission
from verify.results.verdicts import Omitted

_PYTHON = Path(sysconfig.get_path("stdlib"))
_STICKY_CUDA_ERRORS = (
    "illegal memory access",
    "misaligned address",
    "device-side assert",
    "illegal instruction",
    "launch failure",
)
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_LONGEST_MESSAGE = 400
_ITS_MESSAGE = re.compile(r""", f?("[^"]*"|'[^']*')(?=\)?$)""")  # an assert's, which the error has already
UNCOMPILED = "a kernel does not compile"


@dataclass(frozen=True)
class Problem:
    kind: Kind
    severity: Severity
    message: str
    location: str = ""
    subject: str = ""  # the tensor that is wrong, or the type of the exception
    judgement: Judgement | None = None
    ruinous: bool = False  # showing it again would cost a process, or minutes
    example: Example | None = None  # the variation that shows it, if a check made one
    conclusive: bool = False  # seen on the CPU device, it holds for a GPU too
    shown: str = ""  # the operands, if they are too large to be an example's
    shrinkable: bool = True  # or else the finding shows the example as it is
    condition: str = ""
    cause: str = ""  # these are as in a finding
    source: str = ""
    advice: str = ""
    omitted: Omitted | None = None  # its row, if the severity is `unchecked`
    minor: bool = False  # a warning on which its reader could not act
    regression: bool = False  # the previous version runs the example, so nothing excuses a refusal
    deliberate: bool = False  # the author's own assert, raise or static_assert

    @property
    def is_loud(self) -> bool:
        """The caller gets an error, and so no wrong result. An endless loop is the device's exception, and silent."""
        return self.kind is Kind.LAUNCH_REFUSED or (self.kind is Kind.EXCEPTION and not self.conclusive)

    @property
    def omission(self) -> Omission | None:
        row = self.omitted or (Omitted.GRADIENTS if self.kind is Kind.GRADIENT else Omitted.UNJUDGED)
        return row(self.message) if self.severity is Severity.UNCHECKED else None

    @property
    def symptom(self) -> str:
        return symptom_of(self.kind, self.severity, self.location, self.subject)

    def only_a_warning(self, because: str) -> "Problem":
        """What could not be judged stays so."""
        message = f"{self.message.removesuffix('.')}; only a warning, because {because}"
        return replace(self, severity=Severity.WARN, message=message) if self.severity is Severity.FAIL else self


class CudaFault(Exception):
    """The GPU's context is lost, and with it every later launch of this process."""


def summary(error: BaseException) -> str:
    """One line. Triton wraps a compile error once for each call, so the innermost is the one that says why."""
    while isinstance(error, triton.CompilationError) and error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(getattr(error, "error_message", None) or error).split())
    return f"{type(error).__name__}: {text[:_LONGEST_MESSAGE]}" if text else type(error).__name__


def is_the_authors(file: str) -> bool:
    path = Path(file)
    in_python = file.startswith("<frozen") or (path.is_relative_to(_PYTHON) and "-packages" not in file)
    return not in_python and not is_in_a_library(file)


def _line_of(error: BaseException) -> Line | None:
    """The innermost line outside torch, Triton and the harness. For a compile error that is the kernel's."""
    lines = [Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_tb(error.__traceback__)]
    return next((x for x in reversed([*lines, *lines_being_compiled(error)]) if is_the_authors(x.file)), None)


def raised_at(error: BaseException) -> str:
    return str(_line_of(error) or "")


def is_deliberate(error: BaseException) -> bool:
    """Whether an `assert`, `raise`, `static_assert` or `torch._check` of the author's own is what raised it."""
    if compiled := lines_being_compiled(error):
        return is_static_assert(error) and is_the_authors(compiled[-1].file)
    if isinstance(error.__cause__ or error.__context__, DeviceFault | NotModelled):  # only put in other words
        return False
    steps = [error.__traceback__] if error.__traceback__ else []
    while steps and steps[-1].tb_next is not None:
        steps.append(steps[-1].tb_next)
    if not steps or dis.opname[steps[-1].tb_frame.f_code.co_code[steps[-1].tb_lasti]] != "RAISE_VARARGS":
        return False
    codes = [step.tb_frame.f_code for step in steps]
    while codes and codes[-1].co_filename == torch.__file__ and codes[-1].co_name.startswith(("_check", "_assert")):
        codes.pop()
    return bool(codes) and is_the_authors(codes[-1].co_filename)


def stop_if_fatal(error: Exception) -> None:
    """Raises if the error says that the machine, and not the function, can go no further."""
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        raise error
    text = summary(error)
    if "CUDA" in text and any(sign in text for sign in _STICKY_CUDA_ERRORS):
        raise CudaFault(text) from error


def is_exhaustion(error: BaseException | None) -> bool:
    """Whether the machine ran out of something, which says nothing about the function."""
    if isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error):  # torch gives it no type of its own
        return True
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) in _EXHAUSTED


def unchecked(row: Omitted, message: str, ruinous: bool = False) -> Problem:
    return Problem(Kind.EXCEPTION, Severity.UNCHECKED, message, subject=row.code, ruinous=ruinous, omitted=row)


def harness_problem(error: Exception) -> Problem:
    """For an error that left a step of the harness. What ends the whole run is raised again."""
    if isinstance(error, UsageError | CudaFault):
        raise error
    stop_if_fatal(error)
    if is_exhaustion(error):
        return unchecked(Omitted.TOO_LARGE, f"an example ran out of memory: {summary(error)}")
    return unchecked(Omitted.HARNESS_ERROR, describe_harness_error(error))


def problem_from(error: Exception, in_backward: bool) -> Problem:
    if isinstance(error, NotModelled):
        return unchecked(Omitted.NOT_MODELLED, str(error))
    if isinstance(error, TooCostly):
        return unchecked(Omitted.TOO_LARGE, f"an example was stopped: {error}", ruinous=True)
    if is_exhaustion(error) or is_harness_error(error):
        return harness_problem(error)
    if isinstance(error, DeviceFault):
        location = f"{error.file}:{error.line}" if error.line else error.file
        if isinstance(error, CompilerRefusal):  # loud, like any other error of the compiler's
            return Problem(Kind.EXCEPTION, Severity.FAIL, f"{UNCOMPILED}: {error}", location, type(error).__name__)
        return Problem(Kind(error.kind), Severity.FAIL, error.message, location, conclusive=True)
    text = summary(error)
    if isinstance(error, triton.OutOfResources) or "[CUDA]: invalid argument" in text:
        return Problem(Kind.LAUNCH_REFUSED, Severity.FAIL, f"the launch was refused: {text}", raised_at(error))
    stage = "the backward pass" if in_backward else "the function"
    line, deliberate = _line_of(error), is_deliberate(error)
    message, source = f"{stage} raised {text}", line.text if line else ""
    if isinstance(error, triton.CompilationError) and not deliberate:
        message = f"{UNCOMPILED}: {text}"
    elif deliberate and "raise " not in source and not source.endswith("("):
        message += f" at `{_ITS_MESSAGE.sub('', source)}`"
    where = str(line or "")
    return Problem(
        Kind.EXCEPTION, Severity.FAIL, message, where, type(error).__name__, source=source, deliberate=deliberate
    )
