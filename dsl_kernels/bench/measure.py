"""Runs a case with routing on and off."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass

import torch

from dsl_kernels import Op, cutedsl
from dsl_kernels.bench import timing
from dsl_kernels.cases import Case


@dataclass(frozen=True)
class Result:
    op: str
    name: str
    dtype: str
    shape: str
    route: str
    correct: bool
    ours_us: float
    stock_us: float
    floor_us: float


def cases_of(op: Op) -> list[Case]:
    return list(pkgutil.resolve_name(op.benchmarks)()) if op.benchmarks else []


def measure(op: Op, case: Case) -> Result:
    sets = timing.rotation(case.inputs)
    with cutedsl.enabled():
        before = _calls(op)
        result = case.run(*sets[0])
        served = [route for route, count in _calls(op).items() if count > before.get(route, 0)]
    with cutedsl.disabled():  # Before the timing, since a case may work in place.
        correct = case.check(result, *sets[0])
    with cutedsl.enabled():
        # The first timing after large allocations, such as the check's, can be 20% too long.
        timing.device_us(case.run, sets)
        ours_us = timing.device_us(case.run, sets)
    with cutedsl.disabled():
        stock_us = timing.device_us(case.stock or case.run, sets)
    del sets, result
    torch.cuda.empty_cache()  # The graphs' pools are not reused by later cases.
    route = "+".join(served) or "stock"
    return Result(
        op.name, case.name, case.dtype, case.shape, route, correct, ours_us, stock_us, case.floor_us
    )


def _calls(op: Op) -> dict[str, int]:
    counts = cutedsl.stats()["calls"].get(op.public_name, {})
    return {str(route): count for route, count in counts.items()}
