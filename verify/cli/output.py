"""Writing a run to files."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from verify.cache import write_atomically
from verify.errors import UsageError
from verify.render.junit import render_junit
from verify.render.markdown import render_markdown
from verify.results.run import Run
from verify.run.journal import locked

EXIT_STATUS = {"pass": 0, "fail": 1, "unchecked": 2}
RENDERERS: dict[str, Callable[[Run], str]] = {
    ".json": Run.to_json,
    ".md": render_markdown,
    ".xml": render_junit,
}


class Destination:
    """Where a run's reports go. Made before the run, so that a bad path is refused before the work and not after."""

    def __init__(self, folder: Path | None, files: dict[str, Path | None]) -> None:
        """`folder` gets a report of every kind; `files` names single ones by the keys of `RENDERERS`."""
        self._groups = [{kind: file} for kind, file in files.items() if file]
        if folder:
            self._groups.append({kind: folder / f"report{kind}" for kind in RENDERERS})
        self._before = {}
        for file in (file for group in self._groups for file in group.values()):
            with _writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                if file.is_dir() or not os.access(file if _is_stream(file) else file.parent, os.W_OK):
                    raise UsageError(f"cannot write {file}: {'it is a folder' if file.is_dir() else 'no permission'}")
                self._before[file] = _stamp(file)

    def write(self, run: Run) -> Iterator[Path]:
        """Yields each file once written. One that another run wrote meanwhile is kept, and ours goes beside it."""
        for group in self._groups:
            contents = {file: RENDERERS[kind](run).encode() for kind, file in group.items()}
            folder = next(iter(contents)).parent
            with _writing(folder), locked(folder):
                suffix = ""
                if any(_stamp(file) not in (None, self._before[file]) for file in contents):
                    suffixes = (f"-{number}" for number in count(2))
                    suffix = next(each for each in suffixes if not any(_stamp(_beside(f, each)) for f in contents))
                for file, content in contents.items():
                    _write(_beside(file, suffix), content)
                    self._before[file] = _stamp(file) if not suffix else self._before[file]
                    yield _beside(file, suffix)


def _beside(file: Path, suffix: str) -> Path:
    return file.with_stem(file.stem + suffix)


def _is_stream(file: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must be written to and not replaced."""
    return file.exists() and (not file.is_file() or (file.absolute().parts[1] in ("dev", "proc") and file.is_symlink()))


def _stamp(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() and not _is_stream(file) else None


def _write(file: Path, content: bytes) -> None:
    with _writing(file):
        if _is_stream(file):
            with file.open("ab") as stream:
                stream.write(content)
        else:
            write_atomically(file.resolve(), content)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write {path}: {cause}") from None
