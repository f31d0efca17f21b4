"""The top-k calls that `dsl-kernels tune` measures."""

from __future__ import annotations

from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.trials import enlarged
from dsl_kernels.ops import strided_cases
from dsl_kernels.policy.topk import MOST_K, TopKCall

_MOST_ELEMENTS = 1 << 25


def draw(rng: Random) -> TopKCall:
    """Most calls have a large k or many rows, which is where our lead over stock runs out."""
    least = rng.choice([1, 1, 32, 32, 200, 200, MOST_K])
    k = log_uniform(rng, least, 1 << 18 if least == MOST_K else MOST_K)
    n = log_uniform(rng, max(k, 2), rng.choice([32 * k, 1 << 22]))
    most_rows = min(_MOST_ELEMENTS // n, 1 << 18)
    rows = log_uniform(rng, rng.choice([1, max(most_rows // 32, 1)]), most_rows)
    strides = rng.choice([None, None, (n + 3, 1), (1, rows)])
    dtype, is_sorted = rng.choice(["float32", "bfloat16"]), rng.random() < 0.5
    # A small k has many kernels to compile, so it is tried in one direction only.
    largest = k <= 32 or rng.random() < 0.7
    return TopKCall((rows, n), k, dtype, -1, largest, is_sorted, strides)


def cases(call: TopKCall, rng: Random) -> list[Case]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.topk(x, call.k, call.dim, call.largest, call.sorted)

    def check(result: tuple[Tensor, Tensor], x: Tensor) -> bool:
        (values, indices), stock = result, run(x)[0]
        is_distinct = bool(indices.sort(call.dim).values.diff(dim=call.dim).all())
        pair = (each if call.sorted else each.sort(call.dim).values for each in (values, stock))
        return (
            is_distinct and torch.equal(*pair) and torch.equal(values, x.gather(call.dim, indices))
        )

    return [strided_cases.case(kind, call, run, check, 0, kind) for kind in strided_cases.KINDS]


TRIALS = Trials(draw=draw, draw_large=enlarged(draw, _MOST_ELEMENTS), case=cases, calls=1000)
