"""Which libdevice a function is linked with, and how."""

import hashlib
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from verify.device import default_libdevice
from verify.errors import UsageError

_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")  # bare, and in its wrapper


@dataclass(frozen=True)
class Build:
    libdevice: Path | None = None  # None for the one that Triton would use
    ftz: bool = True  # whether it flushes float32 subnormals to zero

    @classmethod
    def of(cls, libdevice: str | PathLike[str] | None, ftz: bool) -> "Build":
        """Refuses a file that is no libdevice, on which Triton's linker could end the process."""
        if libdevice is None:
            return cls(None, ftz)
        try:
            problem = _problem_with(Path(libdevice).read_bytes())
        except OSError as error:
            problem = str(error.strerror).lower()
        if problem:
            raise UsageError(f"{libdevice} is not a libdevice: {problem}. Triton's own is {default_libdevice()}")
        return cls(Path(libdevice).resolve(), ftz)

    @property
    def sha256(self) -> str:
        return hashlib.sha256((self.libdevice or default_libdevice()).read_bytes()).hexdigest()

    @property
    def options(self) -> dict[str, Any]:
        """For a kernel's launch."""
        linked = {"extern_libs": {"libdevice": str(self.libdevice)}} if self.libdevice else {}
        return {"enable_reflect_ftz": self.ftz, **linked}


@cache
def _problem_with(content: bytes) -> str:
    try:
        module = llvm.parse_bitcode(content) if content.startswith(_BITCODE) else llvm.parse_assembly(content.decode())
    except (RuntimeError, UnicodeDecodeError):
        return "its LLVM bitcode is damaged" if content.startswith(_BITCODE) else "it is not LLVM bitcode"
    defines = any(function.name.startswith("__nv_") and not function.is_declaration for function in module.functions)
    return "" if defines else "it defines no __nv_ function"
