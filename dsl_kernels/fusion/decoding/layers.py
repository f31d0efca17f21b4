"""One layer of a cache whose keys and values are in buffers with room to grow.

The step sees the whole of each buffer, and its length as a tensor. The caller's cache keeps views
of the buffers, so it is right after every step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.decoding.floorplan import window_of
from dsl_kernels.fusion.decoding.program import Refusal

_LENGTH, _NEXT_LENGTH, _SLOT, _SHIFT = range(4)
COUNTER_STEPS = 1, 1, 1, 0


def counters_at(length: int, shift: int) -> tuple[int, ...]:
    return length, length + 1, length - shift, shift


class Lease:
    """One stock layer, whose keys and values are views of our buffers for a while."""

    def __init__(
        self, layer: Any, capacity: int, held: Callable[[int], range], filler: float
    ) -> None:
        self._layer, self._held = layer, held
        self._shown: Any = None, None
        self.buffers = [
            each.new_full((*each.shape[:-2], capacity, each.shape[-1]), filler)
            for each in (layer.keys, layer.values)
        ]

    def move_in(self, length: int) -> None:
        before = self._layer.keys, self._layer.values
        if before[0].shape[-2] != len(self._held(length)):
            raise Refusal("a layer of its cache does not hold what its window should")
        for view, tensor in zip(self._views(length), before, strict=True):
            view.copy_(tensor)
        self.show(length)

    def show(self, length: int) -> None:
        layer = self._layer
        layer.keys, layer.values = self._shown = self._views(length)
        if window_of(layer):
            layer.cumulative_length = length

    def is_intact(self) -> bool:
        return self._layer.keys is self._shown[0] and self._layer.values is self._shown[1]

    def compact(self) -> None:
        """Gives the layer tensors of its own, as stock's has."""
        if self.is_intact():
            with suppress(torch.OutOfMemoryError):  # The views are right too.
                own = (each.clone(memory_format=torch.contiguous_format) for each in self._shown)
                self._layer.keys, self._layer.values = own

    def _views(self, length: int) -> Any:
        slots = self._held(length)
        return [each.narrow(-2, slots.start, len(slots)) for each in self.buffers]


class Growing:
    """What a stock layer becomes inside the step."""

    is_compileable = True
    keys: Tensor
    values: Tensor
    counters: Tensor
    slides: bool
    updates: int

    @staticmethod
    def made_of(stock: Any, buffers: list[Tensor], counters: Tensor, slides: bool) -> Any:
        layer: Any = object.__new__(_growing_class(stock.__class__))
        vars(layer).update(vars(stock), counters=counters, slides=slides, updates=0)
        vars(layer).pop("cumulative_length", None)
        layer.keys, layer.values = buffers
        return layer

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        slot = self.counters[_SLOT : _SLOT + 1]
        for buffer, new in (self.keys, keys), (self.values, values):
            buffer.index_copy_(buffer.ndim - 2, slot, new.to(buffer.dtype))
        self.updates += 1
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.counters[_NEXT_LENGTH if self.updates else _LENGTH]

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.keys.shape[-2], self.counters[_SHIFT] if self.slides else 0

    def newest(self) -> list[Tensor]:
        slot = self.counters[_SLOT : _SLOT + 1]
        return [each.index_select(-2, slot) for each in (self.keys, self.values)]


@functools.cache
def _growing_class(stock: type) -> type:
    return type(f"Fixed{stock.__name__}", (Growing, stock), {})
