"""How attention may be called, and which sizes of a call may change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.batches import Batch
from dsl_kernels.fusion.examples import CALLER, Example, leading
from dsl_kernels.fusion.patterns import Examples, dtype_of

_BATCH, _LENGTH, _SIZE = 3, 5, 64
_MOST_HEADS = 256


def examples(module: nn.Module | None, count: int, sizes: list[int]) -> Examples:
    """Calls with heads, as a function gets, and then with rows, as a whole layer does."""
    dtype = dtype_of(module)
    for query, key in _heads(module, sizes, dtype):
        for head, tail in itertools.product([(CALLER,), ()], _options(dtype)):
            if len(call := (*head, query, key, key, *tail)) == count:
                yield call
    widths = (getattr(each, "in_features", None) for each in (module.modules() if module else ()))
    known = [each for each in widths if type(each) is int][:1]
    tables = [(Example((_LENGTH, n), dtype),) * 2 for size in sizes for n in (size, size // 2)]
    for width in known or sizes or [_SIZE]:
        rows = Example((_BATCH, _LENGTH, width), dtype)
        for inputs, rest, tail in itertools.product((1, 3, 2), [(), *tables], _options(dtype)):
            if len(call := (*[rows] * inputs, *rest, *tail)) == count:
                yield call


def _options(dtype: torch.dtype) -> list[tuple[Any, ...]]:
    """What may follow the tensors: a mask, a scale and a probability."""
    shapes = (_LENGTH, _LENGTH), (_BATCH, _LENGTH), (_BATCH, 1, _LENGTH)
    additive = Example((_BATCH, 1, _LENGTH, _LENGTH), dtype)
    masks = [additive, *(Example(shape, torch.bool) for shape in shapes), None]
    tails = [(mask, *numbers) for numbers in [(), (0.125,), (0.125, 0.0)] for mask in masks]
    return [(), *tails, (0.125,)]


def _heads(module: nn.Module | None, sizes: list[int], dtype: torch.dtype) -> Iterator[Any]:
    """A tensor of the module's may have a value for each head, and a size may be a group's."""
    held = [each.numel() for each in (module.parameters(recurse=False) if module else ())]
    for group in sizes or [1, 2]:
        for heads in dict.fromkeys([*held[:1], 2 * group]):
            if heads % group == 0 and heads <= _MOST_HEADS:
                counts = heads, heads // group
                yield [Example((_BATCH, n, _LENGTH, _SIZE), dtype) for n in counts]
                yield [Example((_BATCH, _LENGTH, n, _SIZE), dtype) for n in counts]


def batches(tensors: list[Tensor]) -> Iterator[Batch]:
    """The heads are no part of the batch, and a mask's last dimension is, unlike a table's."""
    tried = []
    for heads, are_masks in (1, True), (2, True), (1, False):
        free = _free_dims(tensors, heads, are_masks)
        if free not in tried:
            tried.append(free)
            yield Batch(tensors, lambda tensor, free=free: free.get(id(tensor), ()))  # type: ignore[misc]


def _free_dims(tensors: list[Tensor], heads: int, are_masks: bool) -> dict[int, list[int]]:
    """By `id`. The first three tensors of floats that have one rank are taken for q, k and v."""
    floats = [each for each in tensors if each.is_floating_point()]
    main = [each for each in floats if each.ndim == floats[0].ndim][:3]
    free = {id(x): [dim for dim in leading(x) if (x.ndim, dim) != (4, heads)] for x in main}
    lengths = {each.shape[dim] for each in main for dim in free[id(each)]}
    counts = {each.shape[heads] for each in main if each.ndim == 4}
    for each in tensors:
        dims = [*leading(each)]
        if each.ndim > 2 and each.shape[-3] in counts:
            dims.remove(each.ndim - 3)
        elif each.ndim == 4 and each.shape[1] not in lengths:
            dims.remove(1)
        is_longer = each.ndim == 4 and counts and each.shape[-1] != main[0].shape[-1]
        is_mask = each.ndim and (each.shape[-1] in lengths or is_longer)
        if are_masks and is_mask and each.is_floating_point():
            dims.append(each.ndim - 1)
        free.setdefault(id(each), dims)
    return free
