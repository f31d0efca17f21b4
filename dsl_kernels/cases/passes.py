"""For cases that run a function forward, and backward too where its inputs need gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dsl_kernels.policy.strided import dense_strides, span

Passes = Callable[..., Sequence[Tensor]]


def random_tensor(
    shape: Sequence[int],
    dtype: str,
    strides: Sequence[int] | None = None,
    aligned: bool = True,
    requires_grad: bool = False,
) -> Tensor:
    strides = strides or dense_strides(shape)
    memory = torch.randn(span(shape, strides) + 1, dtype=getattr(torch, dtype), device="cuda")
    return memory.as_strided(shape, strides, 0 if aligned else 1).requires_grad_(requires_grad)


def both_passes(function: Callable[..., Tensor | Sequence[Tensor]]) -> Passes:
    """Wraps `function` to return its results, and then its inputs' gradients.

    Each result is also used as its own incoming gradient.
    """

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
        wanted = [each for each in leaves if each.requires_grad]
        with torch.set_grad_enabled(bool(wanted)):
            result = function(*leaves)
        results = [result] if isinstance(result, Tensor) else list(result)
        values = [each.detach() for each in results] if wanted else results
        return [*values, *(torch.autograd.grad(results, wanted, values) if wanted else ())]

    return run


def as_accurate(stock: Passes, results: Sequence[Tensor], *inputs: Tensor) -> bool:
    """Whether each result is as near to float64's as stock's is, give or take a rounding."""
    exact = stock(*(x.detach().double().requires_grad_(x.requires_grad) for x in inputs))
    return all(
        (ours - right).norm()
        <= (theirs - right).norm() + torch.finfo(ours.dtype).eps * right.norm()
        for ours, theirs, right in zip(results, stock(*inputs), exact, strict=True)
    )
