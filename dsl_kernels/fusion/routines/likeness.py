"""A call that Dynamo is tracing, as a constant, and real tensors that are like its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, has_static_value

from dsl_kernels.fusion import sites

UNKNOWN = "<unknown>"
"""It describes an object, or a number that may change."""

_TENSOR, _DYNAMIC_SIZE = "<tensor>", 5

Call = tuple[tuple[Any, ...], dict[str, Any]]


def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """All that a trial may know of the call. A size that may change is None."""
    return _described(args), tuple([(key, _described(each)) for key, each in kwargs.items()])


def call_like(args: Any, kwargs: Any) -> Call:
    return _example(args), {key: _example(each) for key, each in kwargs}


def hollow(call: Call) -> None:
    """Frees the memory of a call that guards are to keep, since they read none of its elements."""
    for each in sites.tensors_in(*call):
        each.untyped_storage().resize_(0)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape = tuple([guard_scalar(n) if has_static_value(n) else None for n in value.shape])
        strides = value.stride()
        ranks = tuple([len([b for b in strides if guard_or_false(b < a)]) for a in strides])
        return _TENSOR, shape, ranks, value.dtype, value.device, value.requires_grad
    if isinstance(value, (tuple, list)):
        return tuple([_described(each) for each in value])
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        return value
    is_number = isinstance(value, (int, float)) and has_static_value(value)
    return guard_scalar(value) if is_number else UNKNOWN


def _example(described: Any) -> Any:
    if not isinstance(described, tuple):
        return object() if described == UNKNOWN else described
    if described[:1] != (_TENSOR,):
        return tuple(map(_example, described))
    _, shape, ranks, dtype, device, requires_grad = described
    sizes = [_DYNAMIC_SIZE if n is None else n for n in shape]
    strides = [rank + 1 for rank in ranks]  # They have the real order, and span little memory.
    example = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return example.requires_grad_(requires_grad)
