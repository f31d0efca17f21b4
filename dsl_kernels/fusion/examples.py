"""A call's arguments with their batch shrunk, so that one trace stands for calls of many sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.strided import dense_strides

SMALL_SIZES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
"""Primes, so that no product of some passes for another."""


@dataclass(frozen=True)
class Example:
    """A tensor, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)
    order: tuple[int, ...] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def make(self) -> Tensor:
        strides = dense_strides(self.shape, self.order and self.order[::-1])
        made = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)
        return made.zero_()


def batch_rank(tensor: Tensor) -> int:
    """All dimensions but a row of features count as the batch's. Indices have no such row."""
    return tensor.ndim - 1 if tensor.is_floating_point() and tensor.ndim else tensor.ndim


def shrunk(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """Sizes of 1 stay, and the others keep their order, and which of them are equal."""
    arguments = tuple(arguments)
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    sizes = {size for each in tensors for size in each.shape[: batch_rank(each)] if size > 1}
    small = dict(zip(sorted(sizes), SMALL_SIZES, strict=False))

    def example(tensor: Tensor) -> Example:
        rank = batch_rank(tensor)
        shape = *(small.get(size, size) for size in tensor.shape[:rank]), *tensor.shape[rank:]
        order = None if tensor.is_contiguous() else memory_order(tensor.stride())
        return Example(shape, tensor.dtype, tensor.device, order)

    return tuple(example(each) if isinstance(each, Tensor) else each for each in arguments)
