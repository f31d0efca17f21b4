"""Gives a step's inputs and its cache one size and one address for many steps."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.decoding.floorplan import (
    CHANGING,
    Floorplan,
    Inputs,
    has_keys,
    leaves,
    mapped,
    window_of,
)
from dsl_kernels.fusion.decoding.layers import COUNTER_STEPS, Growing, Lease, counters_at
from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.fusion.huggingface import generation


class FixedInputs:
    """With `is_trial`, unused slots are conspicuous, and the step gets copies of any states."""

    def __init__(self, plan: Floorplan, device: torch.device, *, is_trial: bool = False) -> None:
        self._plan, self.length, self._filler = plan, plan.length, 16 if is_trial else 0
        self._layouts = [*plan.layouts(plan.inputs)]
        rows = [counters_at(plan.length, each.shift) for each in plan.frames.values()]
        both = rows, [COUNTER_STEPS] * len(rows)
        self._counters, self._steps = torch.tensor(both, dtype=torch.int64, device=device)

        self._leases: list[Lease] = []
        self.layers: list[Growing] = []
        """Those of the step's cache that grow."""
        self._own_states = _states_of(plan.own)
        own = [self._layer(each, _twin(each, copies_states=is_trial)) for each in plan.own]
        self.states = _states_of(own)
        """The other tensors of its layers, which a step may change in place."""
        cache = generation.cache_with(plan.cache, own, [*map(self._source_layer, plan.cross)])
        self.inputs = {
            name: mapped(functools.partial(self._target, name), value)
            for name, value in plan.inputs.items()
        } | {plan.cache_name: cache}
        self._targets = [x for _, x in _tensors_in(self.inputs)]
        self._sources: list[Tensor | None] = [None] * len(self._targets)
        # A model that gets no mask may make one, as long as its cache's length on the host.
        if plan.mask_name and plan.growing and self.inputs.get(plan.mask_name) is None:
            shape = len(plan.growing[0].keys), plan.mask_length
            self.inputs[plan.mask_name] = torch.ones(shape, dtype=torch.int64, device=device)

    def load(self, inputs: Inputs) -> bool:
        """Copies in the inputs of the next step, and returns whether they fit."""
        plan, mask = self._plan, inputs.get(self._plan.mask_name)
        is_same_cache = inputs.get(plan.cache_name) is plan.cache and self.is_intact()
        if not (is_same_cache and self.length < plan.end):
            return False
        if [*plan.layouts(inputs)] != self._layouts:
            raise Refusal(CHANGING)
        if mask is not None and mask.shape[1] != self.length + 1:
            raise Refusal("its attention mask and its cache differ in length")
        for place, (name, source) in enumerate(_tensors_in(inputs)):
            if source is not self._sources[place]:
                target = self._targets[place]
                is_padded = source.shape != target.shape
                (target.narrow(1, 0, source.shape[1]) if is_padded else target).copy_(source)
                self._sources[place] = (
                    source if plan.cross and name in generation.SOURCE_INPUTS else None
                )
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
        states = _states_of(self._plan.own) if self.states else []
        has_states = [*map(id, states)] == [*map(id, self._own_states)]
        return has_states and all(lease.is_intact() for lease in self._leases)

    def rewind(self) -> None:
        """Lets the step's Python run again."""
        for layer in self.layers:
            layer.updates = 0

    @contextmanager
    def cut_short(self) -> Iterator[Inputs]:
        """Ends a trial as if the text had one token, and gives stock's inputs for the same step."""
        plan, inputs = self._plan, dict(self._plan.inputs)
        own = [_twin(each, copies_states=True) for each in plan.own]
        for twin, layer in zip(own, plan.own, strict=True):
            if layer in plan.growing:
                twin.keys, twin.values = (x.narrow(-2, 0, 1) for x in (layer.keys, layer.values))
                vars(twin).update({"cumulative_length": 1} if window_of(twin) else {})
        inputs[plan.cache_name] = generation.cache_with(plan.cache, own, plan.cross)
        if inputs.get(plan.mask_name) is not None:
            inputs[plan.mask_name] = self.inputs[plan.mask_name].zero_()[:, :2].fill_(1)
        self._counters.copy_(torch.tensor(counters_at(1, 0)))
        slots = [x.narrow(-2, 1, 1) for each in self.layers for x in (each.keys, each.values)]
        before = [each.clone() for each in slots]
        try:
            yield inputs
        finally:
            for slot, values in zip(slots, before, strict=True):
                slot.copy_(values)

    def release(self, *, compacts: bool) -> None:
        """Lets go of the buffers, one layer at a time. The caller's cache may keep views."""
        self.inputs, self.layers = {}, []
        while self._leases:
            lease = self._leases.pop()
            if compacts:
                lease.compact()

    def _layer(self, layer: Any, twin: Any) -> Any:
        plan = self._plan
        if layer not in plan.growing:
            return twin
        frame = plan.frames[window_of(layer)]
        lease = self._lease(Lease(layer, frame.capacity, frame.held, self._filler))
        counters = self._counters[list(plan.frames).index(frame.window)]
        self.layers.append(Growing.made_of(twin, lease.buffers, counters, frame.slides))
        return self.layers[-1]

    def _source_layer(self, layer: Any) -> Any:
        twin, plan, slots = copy.copy(layer), self._plan, range(self._plan.source)
        if slots and has_keys(layer):
            lease = Lease(layer, plan.source_capacity, lambda length: slots, self._filler)
            twin.keys, twin.values = self._lease(lease).buffers
        elif has_keys(layer):
            twin.keys, twin.values = layer.keys.contiguous(), layer.values.contiguous()
        return twin

    def _lease(self, lease: Lease) -> Lease:
        lease.move_in(self.length)
        self._leases.append(lease)
        return lease

    def _target(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(self._plan.padded(name, tensor))


def _twin(layer: Any, *, copies_states: bool) -> Any:
    twin = copy.copy(layer)
    for name in filter(generation.is_state, vars(layer)):
        setattr(
            twin, name, mapped(Tensor.clone if copies_states else lambda x: x, vars(layer)[name])
        )
    return twin


def _states_of(layers: list[Any]) -> list[Tensor]:
    states = [x for each in layers for name, x in vars(each).items() if generation.is_state(name)]
    return [each for each in leaves(states) if isinstance(each, Tensor)]


def _tensors_in(inputs: Inputs) -> list[tuple[str, Tensor]]:
    return [
        (name, x) for name, each in inputs.items() for x in leaves(each) if isinstance(x, Tensor)
    ]
