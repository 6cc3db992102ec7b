"""The harness's cache folder, and writes that parallel runs can share."""

import os
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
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


def cached_bytes(path: Path, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, kept at `path` under a checksum. A damaged file is made again."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:4] == zlib.crc32(memoryview(stored)[4:]).to_bytes(4) and len(stored) > 4:
            return stored[4:]
    data = make()
    with suppress(OSError):  # a full disk costs only the saving
        write_atomically(path, zlib.crc32(data).to_bytes(4) + data)
    return data
