"""Many comparisons, shared among worker processes, and the table that sums them up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from verify.errors import UsageError
from verify.hardware.case import Case
from verify.hardware.features import feature_cases
from verify.hardware.generator import random_cases
from verify.hardware.instructions import instruction_cases, sweep_cases
from verify.hardware.recording import Entry
from verify.run.pool import Crew
from verify.run.worker import CallFailed, Worker, WorkerLost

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


def describe_gpu(crew: Crew) -> dict[str, str]:
    return crew.submit(lambda worker: worker.call("verify.hardware.compare:describe_gpu", {})).result()


def _compare(item: Case | Entry, worker: Worker) -> Comparison:
    try:
        if isinstance(item, Entry):
            return worker.call("verify.hardware.compare:with_recording", {"entry": item})
        return worker.call("verify.hardware.compare:with_gpu", {"case": item})
    except (WorkerLost, CallFailed) as error:  # a CUDA fault or a crash costs this one case
        return Comparison(item.case if isinstance(item, Entry) else item, "unchecked", last_line(error))


def compare_all(crew: Crew, items: Iterable[Case | Entry]) -> Iterator[Comparison]:
    """A case is compared with the GPU, and an entry with what it recorded."""
    futures = [crew.submit(partial(_compare, item)) for item in items]
    return (future.result() for future in futures)


def last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]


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
