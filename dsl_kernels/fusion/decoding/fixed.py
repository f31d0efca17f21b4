"""Gives a step's inputs and its cache one size and one address for many steps.

Keys and values move into buffers with room to grow. The step sees the whole of each buffer, and its
length as a tensor. The caller's cache keeps views of them, so it is right after every step.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import huggingface
from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.policy import decoding as policy

Inputs = Mapping[str, Any]

_LENGTH, _NEXT_LENGTH, _SLOT, _SHIFT = range(4)  # the counters of a frame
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
        self.cache_name, self.cache = huggingface.cache_among(inputs)
        if reason := huggingface.cache_obstacle(self.cache):
            raise Refusal(reason)
        self.own, self.cross = huggingface.cache_layers(self.cache)
        self.mask_name = mask_name or ""
        mask = inputs.get(self.mask_name)
        with_keys = [each for each in self.own if _has_keys(each)]
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            raise Refusal("its attention mask does not have two dimensions")
        lengths = [each.get_seq_length() for each in with_keys]
        self.length: int = mask.shape[1] - 1 if mask is not None else next(iter(lengths), 0)
        # A layer of another length belongs to an image or a sound, and does not grow.
        self.growing = [x for x, n in zip(with_keys, lengths, strict=True) if n == self.length]
        if with_keys and not self.growing:
            raise Refusal("its attention mask and its cache differ in length")
        self.capacity = policy.capacity(self.length, sum(map(_token_bytes, self.growing)))
        self.frames = {window: self._frame(window) for window in map(_window, self.growing)}
        windows = [each.capacity for each in self.frames.values() if each.slides]
        self.mask_length = self.capacity + max(windows, default=0)
        self.source = _source_length(inputs.get(huggingface.SOURCE_MASK), self.cross)
        self.source_capacity = self.source and policy.source_capacity(self.source)

    @functools.cached_property
    def key(self) -> Hashable:
        frames = tuple((x.capacity, x.window, x.slides) for x in self.frames.values())
        return self.capacity, frames, tuple(self.layouts(self.inputs))

    def layouts(self, inputs: Inputs) -> Iterator[Hashable]:
        """What must stay the same from step to step."""
        for name, value in inputs.items():
            for leaf in () if name == self.cache_name else _leaves(value):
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
        if self.source and name in huggingface.SOURCE_INPUTS and shape[1:2] == (self.source,):
            return shape[0], self.source_capacity, *shape[2:]
        return shape

    def check_room(self, device: torch.device) -> None:
        """Stock's cache grows only as it must, so the room to spare must be ample."""
        sizes = [(each, self.frames[_window(each)].capacity) for each in self.growing]
        sizes += [(each, self.source_capacity) for each in self.cross if _has_keys(each)]
        needed = sum(max(0, size - x.keys.shape[-2]) * _token_bytes(x) for x, size in sizes)
        if needed > _SMALL_BYTES and device.type == "cuda":
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if 2 * needed > torch.cuda.mem_get_info(device)[0] + cached:
                raise Refusal("there is no room for the cache to grow ahead")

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


class FixedInputs:
    """With `is_trial`, unused slots are conspicuous, and the step gets copies of any states."""

    def __init__(self, plan: Floorplan, device: torch.device, *, is_trial: bool = False) -> None:
        self._plan, self.length = plan, plan.length
        self._end = min([plan.capacity, *(each.end for each in plan.frames.values())])
        self._layouts = [*plan.layouts(plan.inputs)]
        self._filler = 16 if is_trial else 0
        self._leases: list[_Lease] = []
        self._targets: list[Tensor] = []
        self._sources: list[Tensor | None] = []

        length, frames = plan.length, plan.frames.values()
        rows = [[length, length + 1, length - each.shift, each.shift] for each in frames]
        steps = [[1, 1, 1, 0]] * len(rows)
        self._counters, self._steps = torch.tensor([rows, steps], dtype=torch.int64, device=device)
        self.layers: list[Any] = []
        """Those of the step's cache that grow."""
        self.states: list[Tensor] = []
        """The other tensors of its layers, which a step may change in place."""
        try:
            own = [self._layer(each, is_trial) for each in plan.own]
            cache = huggingface.cache_with(plan.cache, own, [*map(self._source_layer, plan.cross)])
            self.inputs = {
                name: cache if value is plan.cache else _map(value, self._target, name)
                for name, value in plan.inputs.items()
            }
            # A model that gets no mask may make one, as long as its cache's length on the host.
            if plan.mask_name and plan.growing and self.inputs.get(plan.mask_name) is None:
                shape = len(plan.growing[0].keys), plan.mask_length
                self.inputs[plan.mask_name] = torch.ones(shape, dtype=torch.int64, device=device)
        except BaseException:
            self.release()
            raise

    @property
    def has_room(self) -> bool:
        return self.length < self._end

    def load(self, inputs: Inputs) -> bool:
        """Copies in the inputs of the next step, and returns whether they fit."""
        plan, mask = self._plan, inputs.get(self._plan.mask_name)
        if not (self.has_room and self.is_intact() and inputs.get(plan.cache_name) is plan.cache):
            return False
        if [*plan.layouts(inputs)] != self._layouts:
            raise Refusal("its inputs change shape from step to step")
        if mask is not None and mask.shape[1] != self.length + 1:
            raise Refusal("its attention mask and its cache differ in length")
        given = [x for x in _leaves([*inputs.values()]) if isinstance(x, Tensor)]
        for place, (target, source) in enumerate(zip(self._targets, given, strict=True)):
            if source is not self._sources[place]:
                self._sources[place] = source
                is_padded = source.shape != target.shape
                (target.narrow(1, 0, source.shape[1]) if is_padded else target).copy_(source)
        return True

    def count(self) -> None:
        """The last op of a step."""
        self._counters += self._steps

    def advance(self) -> None:
        """Shows the caller's cache the step that has run."""
        self.length += 1
        for lease in self._leases:
            lease.show(self.length)

    def is_intact(self) -> bool:
        """Whether the caller's cache is as it was left. A callback might have cropped it."""
        return all(lease.is_intact() for lease in self._leases)

    def rewind(self) -> None:
        """Lets the step's Python run again."""
        for layer in self.layers:
            layer.updates = 0

    def release(self) -> None:
        """Leaves the caller's cache with tensors of its own, one layer at a time."""
        self.inputs, self.layers = {}, []
        while self._leases:
            self._leases.pop().release()

    def _layer(self, layer: Any, copies_states: bool) -> Any:
        twin, plan = copy.copy(layer), self._plan

        def state(tensor: Tensor, name: str) -> Tensor:
            self.states.append(tensor.clone() if copies_states else tensor)
            return self.states[-1]

        for name, value in vars(layer).items():
            if huggingface.is_state(name):
                setattr(twin, name, _map(value, state, name))
        if any(layer is each for each in plan.growing):
            frame = plan.frames[_window(layer)]
            self._leases.append(lease := _Lease(layer, frame.capacity, frame.held, self._filler))
            lease.move_in(self.length)
            counters = self._counters[list(plan.frames).index(frame.window)]
            twin = _Growing.made_of(twin, lease.buffers, counters, frame.slides)
            self.layers.append(twin)
        return twin

    def _source_layer(self, layer: Any) -> Any:
        twin, plan = copy.copy(layer), self._plan
        if plan.source and _has_keys(layer):
            slots = range(plan.source)
            lease = _Lease(layer, plan.source_capacity, lambda length: slots, self._filler)
            self._leases.append(lease)
            lease.move_in(self.length)
            twin.keys, twin.values = lease.buffers
        elif _has_keys(layer):
            twin.keys, twin.values = layer.keys.contiguous(), layer.values.contiguous()
        return twin

    def _target(self, tensor: Tensor, name: str) -> Tensor:
        self._targets.append(tensor.new_zeros(self._plan.padded(name, tensor)))
        self._sources.append(None)
        return self._targets[-1]


class _Lease:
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
        if _window(layer):
            layer.cumulative_length = length

    def is_intact(self) -> bool:
        return self._layer.keys is self._shown[0] and self._layer.values is self._shown[1]

    def release(self) -> None:
        if self.is_intact():
            with suppress(torch.OutOfMemoryError):  # The views are right too.
                self._layer.keys, self._layer.values = (x.contiguous() for x in self._shown)

    def _views(self, length: int) -> Any:
        slots = self._held(length)
        return [each.narrow(-2, slots.start, len(slots)) for each in self.buffers]


class _Growing:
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
    return type(f"Fixed{stock.__name__}", (_Growing, stock), {})


def _has_keys(layer: Any) -> bool:
    return isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.ndim > 2


def _source_length(mask: Any, cross: list[Any]) -> int:
    """The length of an encoder's text if it has a mask, and so can be padded. Otherwise 0."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return 0
    lengths = {each.get_seq_length() for each in filter(_has_keys, cross)}
    return mask.shape[1] if lengths == {mask.shape[1]} else 0


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _token_bytes(layer: Any) -> int:
    return int((layer.keys.nbytes + layer.values.nbytes) // max(1, layer.keys.shape[-2]))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (dict, tuple, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _map(value: Any, function: Callable[[Tensor, str], Tensor], name: str) -> Any:
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, each in value.items():
            mapped[key] = _map(each, function, name)
        return mapped
    if isinstance(value, (tuple, list)):
        return type(value)(_map(each, function, name) for each in value)
    return function(value, name) if isinstance(value, Tensor) else value
