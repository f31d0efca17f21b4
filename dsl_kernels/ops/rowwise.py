"""Torch-side code that the ops over rows share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from dsl_kernels import Op

T = TypeVar("T")


def op(name: str, policy: ModuleType, **fields: Any) -> Op:
    """Builds an `Op`. `policy` needs `decide(op, call, arch)`, `grid(op, arch)` and `features`."""
    is_hooked = "overrides" in fields
    fields.setdefault("features", policy.features if is_hooked else None)
    return Op(
        name=name,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        transparent=True,
        waits_for_native_hook=is_hooked,
        **fields,
    )


def chosen(letters: str, mask: Sequence[bool]) -> str:
    return "".join(letter for letter, is_set in zip(letters, mask, strict=False) if is_set)


def if_needed(gradients: str, **by_letter: T) -> list[T | None]:
    return [each if letter in gradients else None for letter, each in by_letter.items()]


def fit_for_backward(
    grad: Tensor, x: Tensor, rows: int, dtype: torch.dtype, *statistics: Tensor
) -> bool:
    """Whether `grad` matches `x`, and each statistic is contiguous, with one value per row."""
    return (grad.shape, grad.dtype) == (x.shape, x.dtype) and all(
        each.dtype == dtype and each.numel() == rows and each.is_contiguous() for each in statistics
    )


def fit_as_parameters(shape: Sequence[int], *tensors: Tensor | None) -> bool:
    """Whether each tensor is either None, or contiguous and of the given shape."""
    given = [each for each in tensors if each is not None]
    return all(tuple(each.shape) == tuple(shape) and each.is_contiguous() for each in given)
