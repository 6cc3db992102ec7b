"""The code that a run depends on: what to ship to a cluster, and what may not change before a resume."""

import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_HARNESS = Path(__file__).resolve().parents[1]


def digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part).digest())
    return total.hexdigest()


@cache
def harness_digest() -> str:
    """Changes with any code or data of the harness, which a version number does not in a checkout."""
    files = [file for file in sorted(_HARNESS.rglob("*")) if file.is_file() and "__pycache__" not in file.parts]
    return digest(file.read_bytes() for file in files if not file.name.startswith("."))


@cache
def _library_folders() -> tuple[Path, ...]:
    named = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    # A folder made by `pip install --target` holds libraries too.
    targets = [entry for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
    return (_HARNESS, *(Path(folder).resolve() for folder in named + targets))


def is_users_file(file: str) -> bool:
    """Whether it is the user's own, rather than part of Python, the harness or an installed package."""
    path = Path(file)
    return path.is_file() and not any(map(path.resolve().is_relative_to, _library_folders()))


def imported_code() -> tuple[list[str], dict[str, str]]:
    """The user's files that this process has imported, and a digest of each installed package that it has.

    Of torch and the like only the version counts, since their modules are many and load at no fixed time.
    """
    files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if module is not None}
    folders = tuple(f"{folder}/" for folder in _library_folders())
    users = sorted({file for file in files.values() if file and not file.startswith(folders) and is_users_file(file)})
    kernels: dict[str, list[str]] = {}
    for name, file in sorted(files.items()):
        package = name.partition(".")[0]
        if file and file not in users and package not in ("torch", "triton", "verify") and _uses_triton(name):
            kernels.setdefault(package, []).append(file)
    return users, {package: digest(Path(file).read_bytes() for file in own) for package, own in kernels.items()}


def _uses_triton(module: str) -> bool:
    return "triton" in vars(sys.modules[module])


def mirrored(root: Path, path: str | Path) -> Path:
    """The place of an absolute path below `root`."""
    return root.joinpath(*Path(path).parts[1:])
