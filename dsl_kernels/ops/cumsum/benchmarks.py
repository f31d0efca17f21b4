"""The cumulative sums that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.ops import strided_cases
from dsl_kernels.policy.cumsum import DTYPE_PAIRS, ITEM_SIZES, CumsumCall

CALLS = {
    "sample-1": CumsumCall((1, 151936)),
    "sample-32": CumsumCall((32, 151936)),
    "many-rows": CumsumCall((4096, 8192)),
    "two-columns": CumsumCall((1_000_000, 2), dim=0),
}

# Stock scans an outer dimension serially, so a trial with a longer one would take seconds.
_LONGEST_OUTER_TRIAL = 1 << 16


def cases() -> Iterator[Case]:
    return (case(name, call) for name, call in CALLS.items())


def case(name: str, call: CumsumCall, kind: str | None = None) -> Case:
    dtype = getattr(torch, call.result_dtype)

    def run(x: Tensor) -> Tensor:
        return x.cumsum(call.dim, dtype=dtype)

    def check(result: Tensor, x: Tensor) -> bool:
        """Compares floats with float64 sums, because stock's 16-bit sums are too inaccurate."""
        if not dtype.is_floating_point:
            return torch.equal(result, run(x))
        exact, magnitude = (each.double().cumsum(call.dim) for each in (x, x.abs()))
        error = (result - exact).abs() - torch.finfo(dtype).eps * exact.abs()
        overflows = exact.abs() > 0.99 * torch.finfo(dtype).max
        return bool(((error <= 1e-5 * magnitude + 1e-7) | overflows).all())

    return strided_cases.case(name, call, run, check, ITEM_SIZES[call.result_dtype], kind)


def _draw(rng: Random) -> CumsumCall:
    shape, dim = strided_cases.draw_rows(rng)
    if dim == 0:
        shape = min(shape[0], _LONGEST_OUTER_TRIAL), shape[1]
    dtype, out_dtype = rng.choice(DTYPE_PAIRS)
    return CumsumCall(shape, dtype, dim, out_dtype)


TRIALS = strided_cases.trials(_draw, case)
