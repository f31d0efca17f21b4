"""Checks and times one trial. This runs in a worker, where no profile applies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from dsl_kernels import Op, cutedsl
from dsl_kernels.bench import timing
from dsl_kernels.bench.timing import Arguments
from dsl_kernels.bench.tuning.choosing import Trial
from dsl_kernels.bench.tuning.measurements import Times, Timing
from dsl_kernels.cases import Case
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.dispatch.checking.comparing import cases_of, compare

_WARM_UP_CALLS = 4  # The native hook takes over a launch by the fourth call.
_BURST_US, _FEWEST_CALLS, _MOST_CALLS = 800, 2, 6
_SETS = 4
_KEPT_BYTES = 2 << 30
# A timing is repeated only if its speed-up is in this range, where noise could change the route.
_CLOSE, _ROUNDS = (0.6, 1.4), 3


def check(trial: Trial) -> None:
    """Raises `Fault` if the trial's kernels give a wrong result.

    This also warms up both sides. Stock's first-call planning can take far longer than a timing.
    """
    op = registry.ops[trial.op]

    @contextmanager
    def routing() -> Iterator[None]:
        served = _served(op)
        with cutedsl.enabled(strict=True):
            yield
        if _served(op) == served:
            raise LookupError("no kernel served the case's call")

    for case in cases_of(op, trial.call, trial.seed):
        compare(op, case, routing)


def time(trial: Trial) -> Timing:
    op = registry.ops[trial.op]
    # A real job wakes autograd's thread once per step. Waking it for every call would swamp the
    # host time.
    with torch.autograd.set_multithreading_enabled(False):
        timings = [_time(op, case) for case in cases_of(op, trial.call, trial.seed)]
    return min(timings, key=lambda each: each.speed_up)


def release_memory() -> None:
    """Frees cached GPU memory for other workers, but only above a limit, since freeing is slow."""
    if torch.cuda.memory_reserved() > _KEPT_BYTES:
        torch.cuda.empty_cache()


def _time(op: Op, case: Case) -> Timing:
    """Times both sides. Each time is the minimum over the rounds, since noise only adds time."""
    sets = timing.rotation(case.inputs, _SETS) if op.device == "cuda" else [case.inputs()]
    ours: list[Times] = []
    stock: list[Times] = []
    for _ in range(_ROUNDS):
        with cutedsl.enabled(strict=True):
            ours.append(_burst(op, case.run, sets, ours))
        # Once we have served a call with dropout, stock's calls would pay for the Python hook.
        switches.ignore_pins()
        with cutedsl.disabled():
            stock.append(_burst(op, case.stock or case.run, sets, stock))
        found = Timing(*(Times(*map(min, zip(*side, strict=True))) for side in (ours, stock)))
        if not _CLOSE[0] < found.speed_up < _CLOSE[1]:
            break
    return found


def _burst(
    op: Op, function: Callable[..., Any], sets: Sequence[Arguments], earlier: list[Times]
) -> Times:
    if op.device == "cpu":
        host = timing.on_host(function, sets, _WARM_UP_CALLS + _MOST_CALLS)
        return Times(host, host)
    if earlier:
        guess = earlier[-1]
    else:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function(*sets[0])
        start.record()
        host = timing.on_host(function, sets[:1], _WARM_UP_CALLS - 1)
        end.record()
        end.synchronize()
        guess = Times(1000 * start.elapsed_time(end) / (_WARM_UP_CALLS - 1), host)
    calls = min(max(round(_BURST_US / guess.end_to_end), _FEWEST_CALLS), _MOST_CALLS)
    return timing.burst(function, sets, calls, guess.host)


def _served(op: Op) -> int:
    calls = cutedsl.stats()["calls"].get(op.public_name, {})
    return calls.get("aot", 0) + calls.get("jit", 0)
