"""What the command asks of a side, and what the side answers. All of it is plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dsl_kernels.cli.compare.gpu_time import GpuTime
from dsl_kernels.cli.job import Job
from dsl_kernels.fusion.report import Report
from dsl_kernels.runtime.reporting.stats import Stats

Kind = Literal["optimizer", "backward", "generate", "module"]
"""What may mark a step, with the most telling first."""

WARM_UP = 3
"""How many of the first steps are not timed, in a script that has steps to spare."""


def profiled_steps(kind: Kind) -> int:
    return 1 if kind == "generate" else 3


class Source(NamedTuple):
    """One thing whose calls are steps. It is known by the same values on both sides."""

    kind: Kind
    name: str
    number: int = 0
    """How many of that kind and name were called before it."""


class Step(NamedTuple):
    seconds: float
    tokens: int = 1
    """How many tokens a call of `generate` added to each text."""
    compiled: bool = False
    """Whether a kernel or a graph was compiled during it."""


class Sample(NamedTuple):
    """Some of one tensor's values."""

    is_float: bool
    values: list[float]


@dataclass(frozen=True)
class Course:
    """The steps that stock ran, which our side follows."""

    source: Source
    steps: int
    profiled: int
    """How many of the last steps are profiled, and so not timed."""
    stops: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    job: Job
    is_stock: bool = True
    fuses: bool = False
    ops: list[str] | None = None
    modules: list[str] | None = None
    kind: Kind | None = None
    steps: int | None = None
    course: Course | None = None


@dataclass(kw_only=True)
class Outcome:
    source: Source | None
    steps: list[Step]
    """With no source, the whole script is the one step."""
    was_stopped: bool = False
    gpu: str | None
    """The name of the GPU, if the script used one."""
    peak_bytes: int = 0
    start: list[Sample]
    """The first call's inputs and weights."""
    losses: list[Sample]
    outputs: list[Sample]
    has_slow_optimizer: bool = False
    """Whether an optimizer has a fused form, and does not use it."""

    # Only our side has these.
    stats: Stats | None = None
    moot: dict[str, list[str]] = field(default_factory=dict)
    fusion: Report | None = None
    may_fuse: bool = False
    gpu_time: GpuTime | None = None
