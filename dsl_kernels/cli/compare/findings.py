"""Sets the two sides' outcomes side by side. `Findings` is the command's JSON."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import Literal

from dsl_kernels.cli.compare import agreement, messages
from dsl_kernels.cli.compare.agreement import Agreement
from dsl_kernels.cli.compare.gpu_time import GpuTime
from dsl_kernels.cli.compare.messages import WARM_UP, Course, Kind, Outcome

Verdict = Literal["faster", "slower", "no clear difference", "unknown"]

_NOISE = 0.03  # Two processes that do the same work may be this far apart.
_BUSY_ENOUGH = 0.8


@dataclass(frozen=True)
class Steps:
    kind: Kind | Literal["script"]
    name: str | None
    timed: int
    left_out: int
    """How many more would have been timed, but for a compile."""
    include_compiles: bool
    include_warm_up: bool


@dataclass(frozen=True)
class Side:
    seconds: float
    """The median step. For `generate`, that is a call's time over its number of tokens."""
    spread: tuple[float, float]
    """The middle half of the steps lie in this range."""
    peak_bytes: int


@dataclass(frozen=True)
class Findings:
    gpu: str | None
    steps: Steps
    stock: Side
    ours: Side
    verdict: Verdict
    speed_up: float | None
    agreement: Agreement | None
    gpu_time: GpuTime | None
    gpu_busy: float | None
    """The share of our side's step for which the GPU had work."""
    waits_for_host: bool | None


def course_of(stock: Outcome) -> Course | None:
    """Profiling slows a step, so it takes steps only from a script that has some left to time."""
    if stock.source is None:
        return None
    spare = (len(stock.steps) - 1) // 2 if stock.gpu else 0
    profiled = min(messages.profiled_steps(stock.source.kind), spare)
    return Course(stock.source, len(stock.steps), profiled, stock.was_stopped)


def compare(stock: Outcome, ours: Outcome) -> Findings:
    """Each step is set against the same step of the other side, since steps may differ in size."""
    course = course_of(stock)
    count = min(len(stock.steps) - (course.profiled if course else 0), len(ours.steps))
    warm_up = WARM_UP if stock.was_stopped and count > WARM_UP else min(WARM_UP, count // 2)
    pairs = list(zip(stock.steps[warm_up:count], ours.steps[warm_up:count], strict=True))
    clean = [(a, b) for a, b in pairs if not (a.compiled or b.compiled)]
    times = [(a.seconds / a.tokens, b.seconds / b.tokens) for a, b in clean or pairs]
    steps = Steps(
        kind=stock.source.kind if stock.source else "script",
        name=stock.source.name if stock.source else None,
        timed=len(times),
        left_out=len(pairs) - len(times),
        include_compiles=not clean,
        include_warm_up=not warm_up,
    )
    before, after = _side([a for a, _ in times], stock), _side([b for _, b in times], ours)
    speed_up = before.seconds / after.seconds if clean and stock.source else None
    busy = min(1.0, ours.gpu_time.busy_seconds / after.seconds) if ours.gpu_time and clean else None
    return Findings(
        gpu=ours.gpu,
        steps=steps,
        stock=before,
        ours=after,
        verdict=_verdict(speed_up, [a / b for a, b in times]),
        speed_up=speed_up,
        agreement=agreement.judge(stock, ours),
        gpu_time=ours.gpu_time,
        gpu_busy=busy,
        waits_for_host=None if busy is None else busy < _BUSY_ENOUGH,
    )


def _side(seconds: list[float], outcome: Outcome) -> Side:
    return Side(statistics.median(seconds), _middle_half(seconds), outcome.peak_bytes)


def _middle_half(values: list[float]) -> tuple[float, float]:
    if len(values) == 1:
        return values[0], values[0]
    low, _, high = statistics.quantiles(values, method="inclusive")
    return low, high


def _verdict(speed_up: float | None, ratios: list[float]) -> Verdict:
    """A difference is clear if it is above the noise, and three steps in four show it."""
    if speed_up is None:
        return "unknown"
    low, high = _middle_half(ratios)
    if speed_up > 1 + _NOISE and low > 1:
        return "faster"
    return "slower" if speed_up < 1 - _NOISE and high < 1 else "no clear difference"
