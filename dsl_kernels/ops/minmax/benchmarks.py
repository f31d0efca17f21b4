"""The backward calls that `dsl-kernels bench` times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.ops.minmax.function import maximum_backward, minimum_backward
from dsl_kernels.policy.minmax import ITEM_SIZES

ELEMENTS = 1 << 26


def minimum_cases() -> Iterator[Case]:
    return (case(torch.minimum, minimum_backward, dtype) for dtype in ITEM_SIZES)


def maximum_cases() -> Iterator[Case]:
    return (case(torch.maximum, maximum_backward, dtype) for dtype in ITEM_SIZES)


def case(forward: Callable[..., Tensor], backward: Callable[..., Any], dtype_name: str) -> Case:
    """With routing off, `backward` makes the same ten launches as autograd does."""
    dtype = getattr(torch, dtype_name)

    def matches_autograd(result: tuple[Tensor, Tensor], grad: Tensor, *inputs: Tensor) -> bool:
        leaves = [each.detach().requires_grad_() for each in inputs]
        return all(map(torch.equal, result, torch.autograd.grad(forward(*leaves), leaves, grad)))

    return Case(
        name=f"64M-{dtype_name}",
        dtype=dtype_name,
        shape=str(ELEMENTS),
        inputs=lambda: tuple(torch.randn(ELEMENTS, dtype=dtype, device="cuda") for _ in range(3)),
        run=backward,
        check=matches_autograd,
        bytes=5 * ELEMENTS * dtype.itemsize,
    )
