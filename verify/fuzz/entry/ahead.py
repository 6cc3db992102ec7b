"""Lets a check in the calling process compile on every core.

Only running an example shows which variants it needs, and a second call of the user's function in this process could
change its state. So forked copies do the coming tasks, from the last one backwards. Their answers are thrown away, and
all that is left of their work is in the cache. Nothing waits for a copy, so one that hangs or dies costs only time.
"""

import faulthandler
import gc
import os
import resource
import signal
import warnings
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from threading import Thread
from typing import NoReturn

from verify.compat.triton_cache import variants_compiled
from verify.fuzz.entry.explore import Explorer
from verify.fuzz.model.observations import Task
from verify.run.pool import usable_cores

_WORTH_A_FORK = 3  # variants compiled here since the last one
_WINDOW = 64  # tasks
_MOST_COPIES = 7
_SECONDS_A_TASK = 60


class CompilingAhead:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self._compiled = explorer, variants_compiled()
        self._spare = min(usable_cores() - 1, _MOST_COPIES) * (explorer.subject.device.kind == "cpu")
        self._copies: list[int] = []
        self._last = ""  # the key of the last task that the copies were given

    def of(self, task: Task, coming: Collection[Task]) -> None:
        """Call this before each task."""
        if self._copies:
            if task.key == self._last or not coming:
                self.close()
        elif self._spare and coming and variants_compiled() - self._compiled >= _WORTH_A_FORK and _can_be_copied():
            tasks = list(islice(coming, _WINDOW))[::-1]
            self._last, self._compiled = tasks[0].key, variants_compiled()
            count = min(self._spare, len(tasks))
            for first in range(count):
                self._fork(tasks[first::count])

    def close(self) -> None:
        while self._copies:
            copy = self._copies.pop()
            with suppress(OSError):  # the caller may have collected it, and its number is then no longer ours
                if os.waitpid(copy, os.WNOHANG)[0] == 0:
                    os.kill(copy, signal.SIGKILL)
                    Thread(target=_collect, args=(copy,), daemon=True).start()

    def _fork(self, tasks: list[Task]) -> None:
        parent = os.getpid()
        with suppress(OSError), warnings.catch_warnings(action="ignore"):  # Python warns if there are threads
            self._copies.append(os.fork() or self._work(tasks, parent))

    def _work(self, tasks: list[Task], parent: int) -> NoReturn:
        try:
            _cut_off()
            self._explorer.subject.store, self._explorer.only_small = None, True
            for task in tasks:
                if os.getppid() == parent:
                    signal.setitimer(signal.ITIMER_PROF, _SECONDS_A_TASK)  # ends a copy that outlives the caller
                    self._explorer.answer(task)
        finally:
            os._exit(0)


def _collect(copy: int) -> None:
    """On a busy machine a copy waits seconds for the time to die in."""
    with suppress(OSError):
        os.waitpid(copy, 0)


def _can_be_copied() -> bool:
    """Not if a copy could write to this process's memory, as it could to a shared tensor or a card's."""
    with suppress(OSError):
        return " rw-s " not in Path("/proc/self/maps").read_text(errors="replace")
    return False


def _cut_off() -> None:
    """A copy reaches none of the caller's open files, takes only idle time, and goes first if memory is short."""
    gc.freeze()  # the caller's garbage may have finalisers
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for each in list(Path("/proc/self/fd").iterdir()):
        os.dup2(nothing, int(each.name))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.nice(19)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
