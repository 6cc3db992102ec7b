"""Stand-ins for CUDA streams and events. A launch has ended when it returns, so there is nothing to wait for."""

import time
from contextlib import nullcontext
from typing import Any


class _Finished:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self, *_: Any) -> None:
        return None

    wait = wait_event = wait_stream = synchronize


class Event(_Finished):
    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._time - self._time)


class Stream(_Finished, nullcontext[None]):
    cuda_stream = 0
    enter_result = None

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()
