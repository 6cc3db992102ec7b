"""A run from start to end: plan, skip what is saved, hand out the rest, and keep each outcome as it comes."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from verify.errors import UsageError
from verify.results.run import Run, Unfinished
from verify.run.journal import Basis, Journal
from verify.run.planning import Machine, Plan, Planners
from verify.run.pool import LocalPool, Pool, with_memory_share
from verify.run.sources import digest, harness_digest
from verify.run.unit import Unit
from verify.run.worker import Limits, Outcome, Worker, WorkerLost


@dataclass(frozen=True)
class Request:
    planners: Planners
    progress_folder: Path
    device: str = "auto"
    seed: int = 0
    seconds: float | None = None
    libdevice: str | None = None
    jobs: int | None = None
    scheduler: str | None = None
    resume: bool = False
    limits: Limits = field(default_factory=Limits)


class Runner:
    """`result()` holds what has finished, however `run()` ends."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.units: list[Unit] = []
        self.outcomes: dict[str, Outcome] = {}
        self.running: dict[Future[Outcome], Unit] = {}
        self.resumed = 0
        self._environment: dict[str, str] = {}
        self._started = datetime.now(UTC)
        self._clock = time.monotonic()

    def run(self, on_change: Callable[[], None] = lambda: None) -> None:
        request = self.request
        with ExitStack() as stack:
            planner = stack.enter_context(closing(Worker(with_memory_share(request.limits, 1))))
            pool = stack.enter_context(closing(self._open_pool(planner)))
            try:
                machine = pool.survey(request.device, request.libdevice)
                arguments = {"planners": request.planners, "device": machine.device, "seed": request.seed}
                plan: Plan = planner.call("verify.run.planning:plan", arguments)
            except WorkerLost as lost:
                raise UsageError(f"could not load what is to be checked: {lost}") from None
            basis = self._basis(machine, plan)
            journal = stack.enter_context(closing(Journal.open(request.progress_folder, basis, request.resume)))
            self.units, self._environment = plan.units, machine.environment
            self.outcomes = {unit.name: saved for unit in self.units if (saved := journal.load(unit.name))}
            self.resumed = len(self.outcomes)
            planner.limits = request.limits
            pool.prepare(plan)
            on_change()
            self._hand_out(pool, journal, on_change)
            if not any(outcome.unfinished for outcome in self.outcomes.values()):
                journal.mark_complete()

    def result(self) -> Run:
        """The results in the plan's order, which does not depend on who finished first."""
        run = Run(self._environment, seed=self.request.seed, started=self._started.isoformat(timespec="seconds"))
        run.seconds = round(time.monotonic() - self._clock, 1)
        for unit in self.units:
            stopped = Unfinished(unit.name, "interrupted", "the run stopped before this was done")
            outcome = self.outcomes.get(unit.name, Outcome(unfinished=stopped))
            run.functions += outcome.functions
            run.kernels += outcome.kernels
            run.unfinished += [outcome.unfinished] if outcome.unfinished else []
        return run

    def _open_pool(self, planner: Worker) -> Pool:
        if self.request.scheduler is None:
            return LocalPool(planner, self.request.jobs)
        from verify.run.cluster import ClusterPool

        return ClusterPool(self.request.scheduler, self.request.limits)

    def _hand_out(self, pool: Pool, journal: Journal, on_change: Callable[[], None]) -> None:
        budget = self.request.seconds
        left = [unit for unit in self.units if unit.name not in self.outcomes]
        # Timed units go last, to share what the others leave of the budget.
        waiting = deque(sorted(left, key=lambda unit: (unit.timed and budget is not None, -unit.cost)))
        timed = sum(unit.timed for unit in waiting)
        deadline = self._clock + (budget or 0) * timed / max(1, sum(unit.timed for unit in self.units))
        while waiting or self.running:
            slots = pool.slots()
            while waiting and len(self.running) < slots:
                unit, seconds = waiting.popleft(), None
                if unit.timed and budget is not None:
                    seconds = max(0.0, deadline - time.monotonic()) / math.ceil(timed / slots)
                    timed -= 1
                self.running[pool.submit(unit, seconds)] = unit
            on_change()
            # Wake now and then, since a cluster may have grown.
            for future in wait(self.running, timeout=5, return_when=FIRST_COMPLETED).done:
                unit, outcome = self.running.pop(future), future.result()
                self.outcomes[unit.name] = outcome
                if not outcome.unfinished:  # a resumed run tries lost units again
                    journal.save(unit.name, outcome)

    def _basis(self, machine: Machine, plan: Plan) -> Basis:
        def summary(value: Any) -> str:
            return digest([json.dumps(value, sort_keys=True, default=str).encode()])

        return {
            "the seed": str(self.request.seed),
            "the time budget": str(self.request.seconds),
            "the choice of work or its settings": summary(self.request.planners),
            **{f"the {name}": value for name, value in machine.environment.items()},
            "triton-verify itself": harness_digest(),
            **{f"the package {name}": value for name, value in plan.packages.items()},
            **{f"the file {file}": digest([Path(file).read_bytes()]) for file in plan.files},
        }
