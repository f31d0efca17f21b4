"""Keeps a few of a tensor's values. It neither waits for the GPU nor holds the tensor's memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cli.compare.messages import Sample
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch.tensors import are_plain

_MOST_VALUES, _MOST_TENSORS = 1024, 4
_FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
_DTYPES = {*_FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool}


def take(value: Any) -> list[Tensor]:
    """Evenly spaced values of the first few tensors in `value`."""
    if compat.under_transform():
        return []
    taken = []
    for tensor in itertools.islice(_tensors_in(value), _MOST_TENSORS):
        count = tensor.numel()
        # An odd stride does not keep to one column of a matrix whose width is a power of two.
        places = torch.arange(0, count, -(-count // _MOST_VALUES) | 1, device=tensor.device)
        taken.append(tensor.detach().take(places))
    return taken


def read(taken: Iterable[Tensor]) -> list[Sample]:
    return [Sample(each.is_floating_point(), each.tolist()) for each in taken]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if are_plain([value]) and value.dtype in _DTYPES and value.numel():
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
