"""The order statistics that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials
from dsl_kernels.ops import strided_cases
from dsl_kernels.policy.dtypes import KEY_SIZES
from dsl_kernels.policy.selection import SelectCall

# Stock uses one block per row, so a trial with a longer row would take seconds.
_LONGEST_TRIAL = 1 << 20


def kthvalue_cases() -> Iterator[Case]:
    for name, shape in ("sample-32", (32, 151936)), ("one-row", (1, 10_000_000)):
        yield case("kthvalue", name, SelectCall(shape, k=shape[1] // 10))


def median_cases(op: str = "median") -> Iterator[Case]:
    for name, shape in ("many-rows", (4096, 8192)), ("one-row", (1, 10_000_000)):
        yield case(op, name, SelectCall(shape))


def nanmedian_cases() -> Iterator[Case]:
    return median_cases("nanmedian")


def case(op: str, name: str, call: SelectCall, kind: str | None = None) -> Case:
    rank = [call.k] if op == "kthvalue" else []
    along = [] if call.dim is None else [call.dim, True]

    def run(x: Tensor) -> Any:
        return getattr(torch, op)(x, *rank, *along)

    def check(result: Any, x: Tensor) -> bool:
        if call.dim is None:
            # Stock's nanmedian rounds the rank to float32, which is wrong for a large tensor.
            return torch.equal(result, x.median())
        values, indices = result
        return torch.equal(values, run(x)[0]) and torch.equal(values, x.gather(call.dim, indices))

    return strided_cases.case(name, call, run, check, 0, kind)


def _draw(op: str, rng: Random) -> SelectCall:
    shape, dim = strided_cases.draw_rows(rng, _LONGEST_TRIAL)
    dtype = rng.choice(list(KEY_SIZES))
    if op == "kthvalue":
        return SelectCall(shape, dtype, dim, k=rng.randint(1, shape[dim]))
    return SelectCall(shape, dtype, None if rng.random() < 0.3 else dim)


def _trials(op: str) -> Trials:
    return strided_cases.trials(functools.partial(_draw, op), functools.partial(case, op))


KTHVALUE_TRIALS, MEDIAN_TRIALS, NANMEDIAN_TRIALS = map(_trials, ("kthvalue", "median", "nanmedian"))
