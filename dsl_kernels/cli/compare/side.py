"""One side's process. It reads a `Plan` from a file, and replaces it with the `Outcome`."""

from __future__ import annotations

import atexit
import os
import pickle
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import IO, Any

import torch
from torch import nn

import dsl_kernels
from dsl_kernels.cli import options
from dsl_kernels.cli.compare import gpu_time, memory, profiling, samples, timing
from dsl_kernels.cli.compare.messages import Outcome, Plan, Step
from dsl_kernels.cli.compare.series import compiles
from dsl_kernels.cli.compare.watching import Watcher
from dsl_kernels.fusion.report import Report
from dsl_kernels.runtime import compat, registry
from dsl_kernels.runtime.imports import when_imported
from dsl_kernels.runtime.orphans import die_with
from dsl_kernels.runtime.reporting.stats import moot_reasons

_SEED = 0


def main() -> None:
    descriptor, parent = map(int, sys.argv[1:])
    die_with(parent)  # The script may be endless.
    os.set_inheritable(descriptor, False)
    file = os.fdopen(descriptor, "r+b")
    plan: Plan = pickle.load(file)
    plan.job.set_path()
    _Side(plan, file).run()


class _Side:
    def __init__(self, plan: Plan, file: IO[bytes]) -> None:
        self._plan, self._file = plan, file
        self._timer = timing.Timer(plan, self._on_enough)
        self._watcher = Watcher(self._timer)
        self._fusion: Callable[[], Report] | None = None
        self._outcome: Outcome | None = None

    def run(self) -> None:
        if self._plan.is_stock:
            _keep_us_out()
        else:
            self._route()
        self._watcher.install()
        atexit.register(self._report)
        os.register_at_fork(after_in_child=self._leave_to_the_parent)
        random.seed(_SEED)
        torch.manual_seed(_SEED)
        when_imported("numpy.random", lambda module: module.seed(_SEED))
        self._began = time.perf_counter(), compiles()
        self._plan.job.run()

    def _route(self) -> None:
        from dsl_kernels import cutedsl
        from dsl_kernels.runtime.native import supply

        chosen = options.load_ops(self._plan.modules, self._plan.ops or ())
        if self._plan.fuses:
            from dsl_kernels.fusion.automatic import fuse_every_model

            self._fusion = fuse_every_model()
        cutedsl.enable(ops=chosen if self._plan.ops else None)
        supply.await_build()  # Only a machine's first job runs without the native hook.

    def _leave_to_the_parent(self) -> None:
        self._watcher.close()
        atexit.unregister(self._report)

    def _on_enough(self) -> None:
        """Stopping raises nothing that the script could catch, and runs none of its handlers.

        One of those might save a model that has had only a few steps over a finished one.
        """
        self._watcher.close()
        if self._plan.course and not self._plan.course.stops:
            self._outcome = self._measure()  # Its models may be gone by the end.
            return
        status = 1
        try:
            self._report(was_stopped=True)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            for stream in sys.stdout, sys.stderr:
                with suppress(Exception):
                    stream.flush()
            os._exit(status)

    def _report(self, *, was_stopped: bool = False) -> None:
        self._watcher.close()
        outcome = self._outcome or self._measure()
        outcome.was_stopped = was_stopped
        outcome.peak_bytes = memory.peak_bytes()
        if not self._plan.is_stock:
            outcome.stats, outcome.moot = dsl_kernels.cutedsl.stats(), moot_reasons()
            outcome.fusion = self._fusion() if self._fusion else None
        self._file.seek(0)
        self._file.truncate()
        self._file.write(pickle.dumps(outcome))
        self._file.flush()

    def _measure(self) -> Outcome:
        timer, gpu = self._timer, memory.fullest_gpu()
        if gpu is not None:
            torch.cuda.synchronize(gpu)
        (began, compiled), series = self._began, timer.chosen()
        whole = Step(time.perf_counter() - began, compiled=compiles() != compiled)
        timer.profiler.stop()
        outcome = Outcome(
            source=None if series is None else series.source,
            steps=[whole] if series is None else series.steps(),
            gpu=None if gpu is None else torch.cuda.get_device_name(gpu),
            start=samples.read(timer.start),
            losses=samples.read(timer.losses),
            outputs=samples.read(timer.outputs()),
            has_slow_optimizer=timer.has_slow_optimizer,
        )
        if gpu is not None and not self._plan.is_stock:
            add_what_is_left(outcome, self._plan, timer)
        return outcome


def add_what_is_left(outcome: Outcome, plan: Plan, timer: timing.Timer) -> None:
    """For our side on a GPU: where its time went, and whether `fuse` would help."""
    course, profiler, stats = plan.course, timer.profiler, dsl_kernels.cutedsl.stats()
    if course and course.profiled and len(outcome.steps) == course.steps:
        hooked = profiling.hooked(registry.ops.values(), stats, moot_reasons())
        steps = sum(each.tokens for each in outcome.steps[-course.profiled :])
        outcome.gpu_time = gpu_time.analyse(profiler.host, profiler.device, hooked, steps)
    if not plan.fuses:
        generates = course is not None and course.source.kind == "generate"
        is_unserved = generates and "generate" not in stats["calls"]
        outcome.may_fuse = is_unserved or any(map(_would_gain, timer.models()))


def _would_gain(model: nn.Module) -> bool:
    """`fuse` leaves the layers of a compiled model to Inductor."""
    from dsl_kernels.fusion import prospects

    return not any(map(compat.is_compiled, model.modules())) and prospects.would_gain(model)


def _keep_us_out() -> None:
    """A script that turns us on by itself must still run as stock.

    `disable()` would not do, since it also turns off PyTorch's own kernels.
    """

    @contextmanager
    def block(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def disarm(cutedsl: ModuleType) -> None:
        vars(cutedsl).update(enable=lambda **options: None, enabled=block, record=block)

    when_imported("dsl_kernels.cutedsl", disarm)
    vars(dsl_kernels).update(fuse=lambda model: Report.of(()))
    for part in "JIT", "AOT", "NATIVE_HOOK":  # Direct functions then find no kernel.
        os.environ[f"DSL_KERNELS_DISABLE_{part}"] = "1"
