"""Changes to other libraries that are undone exactly."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_INHERITED = object()


@contextmanager
def all_replaced(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    originals = []
    try:
        for owner, name, value in replacements:
            originals.append((owner, name, vars(owner).get(name, _INHERITED)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, original in reversed(originals):
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def replaced(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return all_replaced([(owner, name, value)])
