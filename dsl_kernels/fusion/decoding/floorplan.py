"""The sizes that a step's inputs and its cache have once they are fixed."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.policy import decoding as policy

Inputs = Mapping[str, Any]

NO_ROOM = "there is no room for the cache to grow ahead"
CHANGING = "its inputs change shape from step to step"
_SIMPLE = type(None), bool, int, float, str
_SMALL_BYTES = 64 << 20


@dataclass(frozen=True)
class _Frame:
    """Where one kind of layer keeps its keys: that of position p is in slot p - shift."""

    capacity: int
    end: int
    """The length of the text at which it is full."""
    window: int | None = None
    shift: int = 0
    slides: bool = False

    def held(self, length: int) -> range:
        """The slots that stock's layer has when the text has this length."""
        first = max(0, length - self.window + 1) if self.window else 0
        return range(first - self.shift, length - self.shift)


class Floorplan:
    """The sizes that fixed inputs would have for this step. Making it copies nothing."""

    def __init__(self, inputs: Inputs, mask_name: str | None) -> None:
        self.inputs = inputs
        self.cache_name, self.cache = generation.cache_among(inputs)
        if reason := generation.cache_obstacle(self.cache):
            raise Refusal(reason)
        self.own, self.cross = generation.cache_layers(self.cache)
        self.mask_name = mask_name or ""
        mask = inputs.get(self.mask_name)
        with_keys = [each for each in self.own if has_keys(each)]
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise Refusal("its attention mask does not have two dimensions")
        lengths = [each.get_seq_length() for each in with_keys]
        self.length: int = mask.shape[1] - 1 if mask is not None else next(iter(lengths), 0)
        # A layer of another length belongs to an image or a sound, and does not grow.
        self.growing = [x for x, n in zip(with_keys, lengths, strict=True) if n == self.length]
        if with_keys and not self.growing:
            raise Refusal("its attention mask and its cache differ in length")
        self.capacity = policy.capacity(self.length, sum(map(_token_bytes, self.growing)))
        self.frames = {window: self._frame(window) for window in map(window_of, self.growing)}
        self.end = min([self.capacity, *(each.end for each in self.frames.values())])
        """The length of the text at which the cache is full."""
        windows = [each.capacity for each in self.frames.values() if each.slides]
        self.mask_length = self.capacity + max(windows, default=0)
        self.source = _source_length(inputs.get(generation.SOURCE_MASK), self.cross)
        self.source_capacity = self.source and policy.source_capacity(self.source)

    @functools.cached_property
    def cache_key(self) -> Hashable:
        frames = tuple((x.capacity, x.window, x.slides) for x in self.frames.values())
        return self.capacity, frames, *map(type, self.own)

    @functools.cached_property
    def key(self) -> Hashable:
        """Steps with one key can share a program."""
        return self.cache_key, tuple(self.layouts(self.inputs))

    def layouts(self, inputs: Inputs) -> Iterator[Hashable]:
        """What must stay the same from step to step."""
        for name, value in inputs.items():
            for leaf in () if name == self.cache_name else leaves(value):
                if isinstance(leaf, Tensor):
                    yield name, self.padded(name, leaf), leaf.dtype, leaf.device
                elif isinstance(leaf, _SIMPLE):
                    yield name, leaf
                else:
                    raise Refusal(f"its input {name} is a {type(leaf).__name__}")

    def padded(self, name: str, tensor: Tensor) -> tuple[int, ...]:
        shape = tuple(tensor.shape)
        if name == self.mask_name:
            return shape[0], self.mask_length
        if self.source and name in generation.SOURCE_INPUTS and shape[1:2] == (self.source,):
            return shape[0], self.source_capacity, *shape[2:]
        return shape

    def check_room(self, device: torch.device) -> None:
        """Stock's cache grows only as it must, so the room to spare must be ample."""
        sizes = [(each, self.frames[window_of(each)].capacity) for each in self.growing]
        sizes += [(each, self.source_capacity) for each in self.cross if has_keys(each)]
        needed = sum(max(0, size - x.keys.shape[-2]) * _token_bytes(x) for x, size in sizes)
        if needed > _SMALL_BYTES and device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if 2 * needed > torch.cuda.mem_get_info(device)[0] + cached:
                raise Refusal(NO_ROOM)

    def _frame(self, window: int | None) -> _Frame:
        length, capacity = self.length, self.capacity
        if window is None:
            return _Frame(capacity, capacity)
        # A program is tried anew once keys leave the window, to see that its mask hides them.
        if length < window:
            size = min(capacity, policy.whole_tiles(window))
            return _Frame(size, min(size, window), window)
        size, shift = policy.window_capacity(window), length - window
        return _Frame(size, min(capacity, shift + size), window, shift, slides=True)


def has_keys(layer: Any) -> bool:
    return isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.ndim > 2


def _source_length(mask: Any, cross: list[Any]) -> int:
    """The length of an encoder's text if it has a mask, and so can be padded. Otherwise 0."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return 0
    lengths = {each.get_seq_length() for each in filter(has_keys, cross)}
    return mask.shape[1] if lengths == {mask.shape[1]} else 0


def window_of(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _token_bytes(layer: Any) -> int:
    return int((layer.keys.nbytes + layer.values.nbytes) // max(1, layer.keys.shape[-2]))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, tuple, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested containers, with the function applied to each tensor."""
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, each in value.items():
            twin[key] = mapped(function, each)
        return twin
    if isinstance(value, (tuple, list)):
        return type(value)(mapped(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value
