"""Tensors with their batch shrunk, so that one trace stands for calls of many sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.tape import Layout, Mismatch
from dsl_kernels.policy.strided import dense_strides

SMALL_SIZES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41)
"""Stand-in batch sizes. They are primes, so that different products of them never coincide."""

MOST_ELEMENTS = 1 << 25


class Example(NamedTuple):
    """A tensor in a guessed call."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def make(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


CALLER: Any = object()
"""In a guessed call of a function, the module that calls it."""


def leading(tensor: Tensor) -> range:
    return range(batch_rank(tensor))


def batch_rank(tensor: Tensor) -> int:
    """How many dimensions are batch dimensions: all but a float tensor's last, its features."""
    has_features = tensor.ndim and (tensor.is_floating_point() or tensor.is_complex())
    return tensor.ndim - 1 if has_features else tensor.ndim


def zeros(layout: Layout, device: torch.device) -> Tensor:
    if math.prod(layout.shape) > MOST_ELEMENTS:
        raise Mismatch("its rows are too long to trace")
    strides = dense_strides(layout.shape, layout.dims[::-1])
    return torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device=device).zero_()


def blank(layout: Layout, device: torch.device) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros((), dtype=layout.dtype, device=device).expand(layout.shape)


def with_sizes(layout: Layout, dims: Mapping[int, int]) -> Layout:
    return layout._replace(shape=tuple(dims.get(*each) for each in enumerate(layout.shape)))
