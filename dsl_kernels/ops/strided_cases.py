"""What the benchmarks and the trials of top-k, sort, the order statistics and cumsum share."""

from __future__ import annotations

import math
from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.trials import enlarged
from dsl_kernels.policy.strided import dense_strides, span

Fill = Callable[[Tensor], Tensor]

# The kinds of input data to try. Ties slow some kernels more than others, and a policy cannot see
# the data.
KINDS: dict[str, Fill] = {
    "normal": lambda x: x.normal_(),
    "small-integers": lambda x: x.random_(50),
    "near-one": lambda x: x.uniform_(0.99, 1.01),
    "mostly-zero": lambda x: x.normal_(-2.3).relu_(),
}
INTEGER_KINDS: dict[str, Fill] = {
    "small-integers": lambda x: x.random_(2 if x.dtype == torch.bool else 128),
    "any-integers": lambda x: x.random_(),
}

_FEWEST_ELEMENTS, _MOST_ELEMENTS = 1 << 10, 1 << 26
_WORTHWHILE = 1.1


def draw_rows(rng: Random, most_n: int = _MOST_ELEMENTS) -> tuple[tuple[int, int], int]:
    """Draws a matrix shape, and the dimension that the op works along."""
    n = log_uniform(rng, 2, rng.choice([1 << 14, most_n]))
    rows = max(log_uniform(rng, _FEWEST_ELEMENTS, _MOST_ELEMENTS) // n, 1)
    return ((n, rows), 0) if rng.random() < 0.2 else ((rows, n), -1)


def kinds_of(dtype: str) -> dict[str, Fill]:
    return KINDS if getattr(torch, dtype).is_floating_point else INTEGER_KINDS


def case(
    name: str,
    call: Any,
    run: Callable[[Tensor], Any],
    check: Callable[..., bool],
    written_bytes: int,
    kind: str | None = None,
) -> Case:
    """Builds a case from any call that has a `shape`, a `dtype` and `strides`.

    `written_bytes` is the number of output bytes per input element. If `kind` is None, floats are
    normally distributed and integers are small.
    """
    dtype, kinds = getattr(torch, call.dtype), kinds_of(call.dtype)
    fill = kinds[kind or next(iter(kinds))]
    strides = call.strides or dense_strides(call.shape)
    elements = span(call.shape, strides)

    def inputs() -> tuple[Tensor]:
        return (
            fill(torch.empty(elements, dtype=dtype, device="cuda")).as_strided(call.shape, strides),
        )

    return Case(
        name=name,
        dtype=call.dtype,
        shape=" x ".join(map(str, call.shape)),
        inputs=inputs,
        run=run,
        check=check,
        bytes=math.prod(call.shape) * (dtype.itemsize + written_bytes),
    )


def trials(draw: Callable[[Random], Any], make: Callable[[str, Any, str], Case]) -> Trials:
    """`make(name, call, kind)` gives a case. A call is tried on two kinds of data."""

    def cases(call: Any, rng: Random) -> list[Case]:
        return [make(kind, call, kind) for kind in rng.sample(list(kinds_of(call.dtype)), 2)]

    return Trials(
        draw=draw,
        draw_large=enlarged(draw, _MOST_ELEMENTS),
        case=cases,
        calls=250,
        worthwhile=_WORTHWHILE,
    )
