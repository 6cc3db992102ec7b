"""The harness's cache folder, and writes that parallel runs can share."""

import os
import tempfile
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    """A folder under `$TRITON_VERIFY_CACHE`, by default `~/.cache/triton-verify`. It is created if missing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triton-verify"
    folder = Path(os.environ.get("TRITON_VERIFY_CACHE") or default).joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the whole new one, never a part."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(temporary).chmod(0o644)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
