"""Many comparisons, shared among worker processes, and the table that sums them up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import LifoQueue
from typing import Any, Literal

from verify.errors import UsageError
from verify.hardware.case import Case
from verify.hardware.features import feature_cases
from verify.hardware.generator import random_cases
from verify.hardware.instructions import instruction_cases, sweep_cases
from verify.hardware.recording import Entry
from verify.run.worker import CallFailed, Limits, Worker, WorkerLost

Verdict = Literal["identical", "different", "unchecked", "absent"]


@dataclass
class Comparison:
    case: Case
    verdict: Verdict
    detail: str = ""
    entries: list[Entry] = field(default_factory=list)


def all_cases(seed: int, kernels: int) -> list[Case]:
    return [*sweep_cases(), *instruction_cases(), *feature_cases(), *random_cases(seed, kernels)]


def chosen(cases: list[Case], words: list[str]) -> list[Case]:
    """The cases whose group or name holds one of the words, or all if there are none."""
    matches = {word: {x.name for x in cases if word.lower() in f"{x.group}\n{x.name}".lower()} for word in words}
    for word, names in matches.items():
        if not names:
            raise UsageError(f"no case has {word!r} in its group or name.")
    return [case for case in cases if not words or any(case.name in names for names in matches.values())]


class Surveyor:
    """A CUDA fault or a crash costs one case and one worker."""

    def __init__(self, jobs: int) -> None:
        self._workers = [Worker(Limits()) for _ in range(jobs)]
        self._threads = ThreadPoolExecutor(jobs)
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def _call(self, function: str, **arguments: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(f"verify.hardware.compare:{function}", arguments)
        finally:
            self._idle.put(worker)

    def _compare(self, item: Case | Entry) -> Comparison:
        case = item if isinstance(item, Case) else item.case
        try:
            return self._call("with_gpu", case=item) if item is case else self._call("with_recording", entry=item)
        except (WorkerLost, CallFailed) as error:
            return Comparison(case, "unchecked", str(error).strip().splitlines()[-1])

    def describe_gpu(self) -> dict[str, str]:
        return self._threads.submit(self._call, "describe_gpu").result()

    def compare(self, items: Iterable[Case | Entry]) -> Iterator[Comparison]:
        """A case is compared with the GPU, and an entry with what it recorded."""
        return self._threads.map(self._compare, items)

    def close(self) -> None:
        for worker in self._workers:
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


def table(comparisons: list[Comparison]) -> list[str]:
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for comparison in comparisons:
        groups[comparison.case.group][comparison.verdict] += 1
    width = max(map(len, groups), default=0)
    return [
        f"{group:<{width}}  {counts['identical']:>5} of {counts.total():<5} identical"
        + "".join(f", {count} {verdict}" for verdict, count in counts.items() if verdict != "identical")
        for group, counts in groups.items()
    ]
