"""A call's arguments with their batch shrunk, so that one trace stands for calls of many sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.policy.order import memory_order
from dsl_kernels.policy.strided import dense_strides

SMALL_SIZES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
"""Stand-in batch sizes. They are primes, so that different products of them never coincide."""

_NEXT_SIZE = dict(itertools.pairwise((*SMALL_SIZES, 43)))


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


def resized(example: Any) -> Any:
    """`example`, with each of its stand-in sizes replaced by the next."""
    if type(example) is not Example:
        return example
    rank = len(example.shape) - example.dtype.is_floating_point
    batch = (_NEXT_SIZE.get(size, size) for size in example.shape[:rank])
    return replace(example, shape=(*batch, *example.shape[rank:]))


def batch_rank(tensor: Tensor) -> int:
    """How many dimensions are batch dimensions: all but a float tensor's last, its features."""
    return tensor.ndim - 1 if tensor.is_floating_point() and tensor.ndim else tensor.ndim


def shrunk(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """`arguments`, with each tensor replaced by an `Example` whose batch sizes are small primes.

    Sizes of 1 stay 1. The others keep their relative order, and equal sizes stay equal.
    """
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
