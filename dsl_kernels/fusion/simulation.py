"""Runs a tape's actions on zeros, to learn the dtype, shape and layout of each result.

No child is called, no random number is drawn, and nothing large is allocated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import examples
from dsl_kernels.fusion.tape import Action, Kind, Layout, Mismatch, leaves_of
from dsl_kernels.fusion.vocabulary import AXES, CUTS, JOINS, RESHAPES

_GROWTH, _SMALL = 8, 1 << 18
_VIEWS = CUTS | (AXES | RESHAPES) - {"flatten", "reshape", "reshape_as"}


def autocast_dtype(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


class Simulation:
    """If it `is_frugal`, a result may be only a few times as large as the largest input."""

    def __init__(self, *, is_frugal: bool = True) -> None:
        self._largest, self._allocated, self._is_frugal = 0, 0, is_frugal

    def given(self, tensor: Tensor) -> Tensor:
        self._largest = max(self._largest, tensor.numel())
        return tensor

    def run(self, action: Action, look_up: Callable[[Any], Any]) -> Any:
        args, kwargs = action.arguments(look_up)
        if action.kind is Kind.CHILD:
            return self._product(args[0], action.function(args[0].shape))
        if action.kind is Kind.MATMUL:
            return self._product(args[0], _matmul_shape(action.name, args[0].shape, args[1].shape))
        if action.name == "scaled_dot_product_attention":
            return self._product(args[0], (*args[0].shape[:-1], args[2].shape[-1]))
        if action.kind is Kind.LOSS:
            return args[0].new_zeros(args[1].shape if kwargs.get("reduction") == "none" else ())
        if action.kind is Kind.RANDOM:
            return args[0] if action.is_in_place else args[0].clone()
        if action.kind is Kind.CAST and _is_blank(x := args[0]):
            corner = x.as_strided((), ())
            cast = action.function(corner, *args[1:], **kwargs)
            return x if cast is corner else cast.expand(x.shape)
        if action.kind is not Kind.NUMBER and action.name != "piece":
            self._allocate(_most_elements(action.name, leaves_of((args, *kwargs.values()))))
        return action.function(*args, **kwargs)

    def _product(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        self._allocate(0)
        layout = Layout(autocast_dtype(x.device.type) or x.dtype, shape, ())
        order = tuple(dim for dim, size in enumerate(shape) if size > 1)
        return self.given(examples.zeros(layout._replace(order=order), x.device))

    def _allocate(self, elements: int) -> None:
        self._allocated += elements
        is_outsized = elements > max(_GROWTH * self._largest, _SMALL)
        if (is_outsized and self._is_frugal) or self._allocated > 4 * examples.MOST_ELEMENTS:
            raise Mismatch("it makes a tensor that is too large to trace")


def _most_elements(name: str, leaves: list[Any]) -> int:
    """An upper bound on what a function allocates."""
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    counts = [each for each in leaves if type(each) is int and each > 1]
    if name in _VIEWS and len(tensors) == 1:
        return 0
    if name in JOINS:
        return sum(each.numel() for each in tensors)
    if name in ("einsum", "conv1d", "bmm"):  # Their operands do not broadcast.
        return max(each.numel() for each in tensors)
    if name == "pad":
        shape = tensors[0].shape
        pads = [each for each in leaves if type(each) is int][: 2 * len(shape)]
        extra = [*map(sum, zip(pads[::2], pads[1::2], strict=False)), *[0] * len(shape)]
        return math.prod(map(sum, zip(reversed(shape), extra, strict=False)))
    elements = math.prod(_broadcast(each.shape for each in tensors))
    is_sized = not tensors or name.startswith(("repeat", "new_"))
    return elements * math.prod(counts) if is_sized else elements


def _broadcast(shapes: Iterable[Any]) -> tuple[int, ...]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(max, columns))[::-1]


def _matmul_shape(name: str, a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    if len(b) < 2 or (len(b) > 2 and (name == "linear" or len(a) < 2)):
        raise Mismatch(f"it uses {name}")
    return *_broadcast([a[:-2], b[:-2]]), *a[-2:-1], b[0 if name == "linear" else -1]


def _is_blank(tensor: Tensor) -> bool:
    return tensor.numel() > _SMALL and not any(tensor.stride())
