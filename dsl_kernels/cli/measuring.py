"""Takes trials through compiling, checking and timing, with progress on the way."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from dsl_kernels import __version__
from dsl_kernels.bench.tuning import workers
from dsl_kernels.bench.tuning.choosing import Trial
from dsl_kernels.bench.tuning.measurements import Measurement, Origin
from dsl_kernels.bench.tuning.workers import Outcome, Worker
from dsl_kernels.cli import building, options
from dsl_kernels.cli.output import BadInput, counted, tracked
from dsl_kernels.cli.selection import Selection
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.op import Op

_MOST_WORKERS, _BYTES_A_WORKER = 16, 4 << 30
_CHECKING_SHARE = 0.4


def this_card(ops: Iterable[Op]) -> Card:
    """The current GPU, or the host if all of the ops run there."""
    import torch

    from dsl_kernels.runtime.dispatch import devices

    needs_gpu = any(op.device == "cuda" for op in ops)
    if needs_gpu and not torch.cuda.is_available():
        raise OSError("tune needs a CUDA device, and PyTorch finds none")
    card = devices.card(torch.device("cuda", 0) if needs_gpu else torch.device("cpu"))
    if isinstance(card, Decline):
        raise OSError(card.reason)
    return card


def origin_of(card: Card) -> Origin:
    import torch

    made_with = {"dsl-kernels": __version__, "torch": str(torch.__version__)}
    return Origin(str(card.name), card.arch, made_with)


def measure(
    trials: list[Trial],
    origin: Origin,
    modules: list[str] | None,
    jobs: int | None,
    deadline: float,
    save: Path | None,
) -> list[Measurement]:
    if save and save.exists():
        raise BadInput(f"{save} exists; --from pools measurements from several files")
    found: list[Measurement] = []
    errors: Counter[str] = Counter()
    with ExitStack() as stack:
        file = stack.enter_context(open(save or os.devnull, "w", buffering=1))
        print(origin.render(), file=file)
        load_ops = functools.partial(options.load_ops, modules)
        count = min(jobs or _default_workers(), len(trials))
        crew = [stack.enter_context(closing(Worker(load_ops))) for _ in range(count)]
        for trial, timing, fault, error in _outcomes(trials, crew, jobs, deadline):
            op = registry.ops[trial.op]
            if error:
                errors[f"{op.public_name}: {error}"] += 1
            elif timing or fault:
                found.append(Measurement(op, trial.call, timing, fault))
                print(found[-1].render(), file=file)
    for error, count in errors.most_common(10):
        print(f"Could not measure {counted(count, 'call')} of {error}", file=sys.stderr)
    return found


def _outcomes(
    trials: list[Trial], crew: list[Worker], jobs: int | None, deadline: float
) -> Iterator[Outcome]:
    specs = list(dict.fromkeys(spec for trial in trials for spec in trial.specs))
    failed = {each.spec for each in building.build(Selection(specs), jobs, quiet=True).failures}
    for trial in trials:
        if not failed.isdisjoint(trial.specs):
            yield Outcome(trial, error="its kernel did not compile; `dsl-kernels prewarm` says why")
    trials = [trial for trial in trials if failed.isdisjoint(trial.specs)]
    now = time.monotonic()
    checks = workers.check(crew, trials, now + _CHECKING_SHARE * (deadline - now))
    yield from tracked(checks, "Checking", len(trials), "call")
    total = sum(len(worker.checked) for worker in crew)
    yield from tracked(workers.time_checked(crew, deadline), "Timing", total, "call")


def _default_workers() -> int:
    import torch

    most = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    if torch.cuda.is_available():
        most = min(most, torch.cuda.get_device_properties(0).total_memory // _BYTES_A_WORKER)
    return max(most, 1)
