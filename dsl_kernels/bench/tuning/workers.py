"""The processes that trials run in.

Several workers check trials at once, since most of a check is stock's planning on the host. They
then take turns to time the trials. A kernel that crashes or hangs kills one worker, not the run.
"""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from dsl_kernels.bench.tuning.choosing import Trial
from dsl_kernels.bench.tuning.measurements import Timing
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime.dispatch.checking.process import Process
from dsl_kernels.runtime.settings import Environment

TIMEOUT = 300.0
_TURNS = 16


class Outcome(NamedTuple):
    trial: Trial
    timing: Timing | None = None
    fault: str | None = None
    """What our kernel did wrong."""
    error: str | None = None
    """Why the trial gave no measurement, such as a lack of memory."""


class Worker:
    def __init__(self, load_ops: Callable[[], object]) -> None:
        self._load_ops = load_ops
        self.checked: list[Trial] = []
        self._start()

    def ask(self, action: str, trial: Trial) -> None:
        self._trial = trial
        self.connection.send((action, trial))

    def answer(self, timeout: float) -> Outcome:
        try:
            answered = self.connection.poll(timeout)
            fields = self.connection.recv() if answered else {"fault": "a call never returned"}
        except (EOFError, OSError):
            fields = {"fault": "a call crashed its process"}
        if "fault" in fields:  # Its CUDA context may be beyond use.
            self.close()
            self._start()
        return Outcome(self._trial, **fields)

    def close(self) -> None:
        self._process.close()

    def _start(self) -> None:
        variables = os.environ | Environment.read().for_trials()
        # What an op prints goes to stderr, since it must not spoil a JSON report.
        self._process = Process(f"{__name__}:serve", variables, output=2)
        self.connection = self._process.connection
        self.connection.send(self._load_ops)


def check(workers: Sequence[Worker], trials: Sequence[Trial], deadline: float) -> Iterator[Outcome]:
    """Checks trials in parallel until the deadline. Each worker keeps its passes in `checked`."""
    queues = dict(zip(workers, _shared_out(trials, len(workers)), strict=True))
    idle = list(workers)
    busy: dict[Any, Worker] = {}
    while True:
        while idle and any(queues.values()) and time.monotonic() < deadline:
            worker = idle.pop()
            worker.ask("check", (queues[worker] or max(queues.values(), key=len)).popleft())
            busy[worker.connection] = worker
        if not busy:
            return
        for connection in wait(list(busy), TIMEOUT) or list(busy):
            idle.append(worker := busy.pop(connection))
            outcome = worker.answer(timeout=0)
            if not (outcome.fault or outcome.error):
                worker.checked.append(outcome.trial)
            yield outcome


def time_checked(workers: Sequence[Worker], deadline: float) -> Iterator[Outcome]:
    """Times one trial at a time. Workers take short turns, so a deadline leaves no op out."""
    for turn in range(_TURNS):
        for worker in workers:
            count = len(worker.checked)
            for trial in worker.checked[count * turn // _TURNS : count * (turn + 1) // _TURNS]:
                if time.monotonic() > deadline:
                    return
                worker.ask("time", trial)
                yield worker.answer(TIMEOUT)


def _shared_out(trials: Sequence[Trial], count: int) -> list[deque[Trial]]:
    """Returns a queue of trials for each worker.

    All calls of one kernel go to one worker, because stock compiles for them again in each process.
    """
    owners: dict[tuple[str, tuple[Spec, ...]], int] = {}
    loads: dict[str, list[int]] = defaultdict(lambda: [0] * count)
    for (op, specs), size in Counter((each.op, each.specs) for each in trials).most_common():
        owner = owners[op, specs] = min(range(count), key=loads[op].__getitem__)
        loads[op][owner] += size
    queues: list[deque[Trial]] = [deque() for _ in range(count)]
    for trial in trials:
        queues[owners[trial.op, trial.specs]].append(trial)
    return queues


def serve(connection: Connection) -> None:
    """A worker's side. It is sent a function that loads the ops, and then trials."""
    from dsl_kernels.bench.tuning import measuring
    from dsl_kernels.runtime.dispatch.checking.comparing import Fault

    connection.recv()()
    while True:
        action, trial = connection.recv()
        try:
            fields = {"timing": getattr(measuring, action)(trial)}
        except Fault as fault:
            fields = {"fault": str(fault)}
        except Exception as error:
            fields = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
        measuring.release_memory()
        connection.send(fields)
