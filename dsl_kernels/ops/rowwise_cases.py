"""What the benchmarks and the trials of row-wise ops share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.trials import enlarged
from dsl_kernels.policy.rows.layouts import ITEM_SIZES
from dsl_kernels.policy.sizes import round_up
from dsl_kernels.policy.strided import Strides
from dsl_kernels.runtime import compat

FEWEST_ELEMENTS, MOST_ELEMENTS = 1 << 12, 1 << 28
_WORTHWHILE = 1.2
"""The least speed-up that is worth routing.

A small call is host-bound with either kernel, so it should keep stock's exact results.
"""


def trials(
    draw: Callable[[Random], Any], case: Callable[[Any], Case], *, has_node: bool = False
) -> Trials:
    """Builds the `Trials` of a row-wise op.

    A stock kernel follows each call, as it would in a real job. Two of our kernels launched back to
    back would overlap through PDL.

    `has_node` says that the op's autograd node is written in Python. Such an op takes more host
    time in training, so only gains on calls with gradients count as a reason to route.
    """

    def among_others(call: Any, rng: Random) -> Case:
        alone = case(call)

        def run(*arguments: Any) -> Any:
            result = alone.run(*arguments)
            compat.cuda_sleep(0)
            return result

        return replace(alone, run=run)

    return Trials(
        draw=draw,
        draw_large=enlarged(draw, MOST_ELEMENTS),
        case=among_others,
        calls=250,
        worthwhile=_WORTHWHILE,
        gain_counts=lambda call: not has_node or bool(call.gradients),
    )


def draw_dtype(rng: Random) -> str:
    return rng.choice(["bfloat16", "float32"])


def draw_rows(rng: Random, most_n: int) -> tuple[tuple[int, int], Strides | None]:
    """Draws a matrix shape and its strides: usually None, and sometimes those of a slice."""
    n = log_uniform(rng, 4, most_n)
    n = round_up(n, 8) if rng.random() < 0.7 else n
    rows = max(log_uniform(rng, FEWEST_ELEMENTS, MOST_ELEMENTS) // n, 1)
    return (rows, n), (n + rng.choice([1, 8]), 1) if rows > 1 and rng.random() < 0.15 else None


def case(
    call: Any,
    inputs: Callable[[], tuple[Any, ...]],
    run: Callable[..., Any],
    passes: int,
    name: str = "trial",
    narrow_tolerance: float = 0.05,
) -> Case:
    """`passes` counts the tensors of the call's shape that must be read or written."""
    tolerance = 1e-4 if call.dtype == "float32" else narrow_tolerance

    def is_near_stock(result: Any, *arguments: Any) -> bool:
        pairs = zip(_tensors(result), _tensors(run(*arguments)), strict=True)
        return all(
            (ours.float() - stock).norm() <= tolerance * (stock.float().norm() + 1e-3)
            for ours, stock in pairs
        )

    return Case(
        name=name,
        dtype=call.dtype,
        shape=" x ".join(map(str, call.shape)),
        inputs=inputs,
        run=run,
        check=is_near_stock,
        bytes=passes * math.prod(call.shape) * ITEM_SIZES[call.dtype],
    )


@dataclass(frozen=True)
class ForwardAndBackward:
    """One training step of `function`: the forward and then the backward.

    A call takes the function's inputs, followed by the gradient of its result. It returns the
    result, followed by the gradients of the floating-point inputs.
    """

    function: Callable[..., Tensor]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in tensors[:-1]]
        result, wanted = self.function(*leaves), [each for each in leaves if each.requires_grad]
        return result.detach(), *torch.autograd.grad(result, wanted, tensors[-1])


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [t for t in result if t is not None]
