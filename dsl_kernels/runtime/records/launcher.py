"""Repeats a launch record from Python, for the calls that have one signature."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compat import current_stream
from dsl_kernels.runtime.handles import address
from dsl_kernels.runtime.launch_record import Buffer, Computed, LaunchRecord
from dsl_kernels.runtime.op import Kernel, Launch
from dsl_kernels.runtime.records import modes, writing
from dsl_kernels.runtime.records.frames import Frame, Held, getter, nest
from dsl_kernels.runtime.records.node import Recipe
from dsl_kernels.runtime.records.traced_calls import Passed, Path, TracedTensor, located_call
from dsl_kernels.runtime.records.writing import Layout

Chore = Callable[[Held], None]
Recorder = Callable[..., LaunchRecord | None]

_GIVEN, _STREAM, _NONE, _NULL = range(4)  # The slots that every launch has.


def launcher(
    launch_record: Recorder,
    kernel: Kernel,
    spec: Spec,
    call: Any,
    device: torch.device,
    *,
    backward: Launch | None = None,
) -> Launch:
    """The launch that a record states, for a `bind` that runs torch ops around it.

    The record is asked for at the first call, and later calls must pass their arguments alike.
    `backward` is the direct function that the record's `gradients` call.
    """
    made: list[Launch] = []

    def launch(*args: Any, **kwargs: Any) -> Any:
        if not made:
            given = spec.op, kernel, functools.partial(launch_record, spec, call, device), device
            made.append(Launcher(*given, args, kwargs, backward).function())
        return made[0](*args, **kwargs)

    return launch


class Launcher:
    """Sorts a record's values into the slots of a frame, and its work into lists over them."""

    def __init__(
        self,
        name: str,
        kernel: Kernel | None,
        recorder: Recorder,
        device: torch.device,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        backward: Launch | None,
    ) -> None:
        (args, kwargs), self._tensors = located_call(args, kwargs)
        if (record := recorder(*args, **kwargs)) is None:
            raise TypeError(f"{name} has no bind, so it must give a launch record for every call")
        for each in self._tensors:  # The launcher outlives this call, and its tensors must not.
            each.real = None
        self.record, self._kernel, self._device = record, kernel, device
        self._allocate = _ALLOCATORS[device.type]
        self._frame = Frame()
        self._frame.blank += [None, None, None, 0]
        self._slots: dict[Any, int] = {(): _GIVEN, None: _NONE}
        self._picks: list[tuple[int, int, int]] = []
        self._allocations: list[tuple[int, Layout]] = []
        self._addresses: list[tuple[int, int, Callable[[Tensor], int]]] = []
        self._before: list[Chore] = []
        self._after: list[Chore] = []

        self._computing = self._before
        self._arguments = nest(self._frame, record.arguments, self._argument, _packed)
        self._computing = self._after
        self._named: dict[Any, int] = {}  # the tensors that outlive the launch
        self._results = [*map(self._lasting, record.results)]
        self._recipe = record.gradients and Recipe(name, record.gradients, self._lasting, backward)
        self._shown = [*map(self._slot, record.replaces[1:])]

    @property
    def made(self) -> list[Buffer | Computed]:
        """What the launch makes that is returned or kept. The results come first."""
        return [each for each in self._named if isinstance(each, (Buffer, Computed))]

    def function(self) -> Launch:
        launch = self._runner(self._finisher())
        if not self.record.replaces:
            return launch

        def watched(*args: Any, **kwargs: Any) -> Any:
            if not modes.hidden.get():
                return launch(*args, **kwargs)
            run = self._runner(getter([self._named[each] for each in self.made]))
            tensors = getter(self._shown)(self._picked(args, kwargs))
            made = modes.shown_as(self.record.replaces[0], tensors, lambda: [*run(*args, **kwargs)])
            return self.finish_with(made, args, kwargs)

        return watched

    def _runner(self, finish: Callable[[Held], Any]) -> Launch:
        """The launch. It runs on every call, so what it needs is in one tuple of its own."""
        index = self._device.index if self._device.type == "cuda" else None
        setup = self._frame.blank, self._picks, self._allocate, self._allocations, self._before
        work = *setup, self._kernel, self._addresses, index, self._arguments, self._after, finish

        def run(*args: Any, **kwargs: Any) -> Any:
            blank, picks, allocate, new, before, kernel, addresses, index, pack, after, finish = (
                work
            )
            held = blank.copy()
            held[_GIVEN] = (*args, *kwargs.values()) if kwargs else args
            for slot, parent, place in picks:
                held[slot] = held[parent][place]
            for slot, layout in new:
                held[slot] = allocate(*layout)
            for chore in before:
                chore(held)
            if kernel is not None:
                for slot, tensor, address_of in addresses:
                    held[slot] = address_of(held[tensor])
                held[_STREAM] = 0 if index is None else current_stream(index)
                kernel(*pack(held))
            for chore in after:
                chore(held)
            return finish(held)

        return run

    def finish_with(
        self, made: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The call's result, where something else has made the tensors in `self.made`."""
        held = self._picked(args, kwargs)
        for each, tensor in zip(self.made, made, strict=True):
            held[self._named[each]] = tensor
        return self._finisher()(held)

    def _picked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Held:
        held = self._frame.blank.copy()
        held[_GIVEN] = *args, *kwargs.values()
        for slot, parent, place in self._picks:
            held[slot] = held[parent][place]
        return held

    def _finisher(self) -> Callable[[Held], Any]:
        results = operator.itemgetter(*self._results or [_NONE])
        if not (recipe := self._recipe):
            return results

        def finish(held: Held) -> Any:
            recipe.attach(held)
            return results(held)

        return finish

    def _lasting(self, value: Any) -> int:
        slot = self._slot(value)
        if not isinstance(value, Passed):
            self._named[value] = slot
        return slot

    def _argument(self, value: Any) -> int | None:
        if value is LaunchRecord.STREAM or value is None:
            return _NULL if value is None else _STREAM
        if isinstance(value, Passed):
            return self._slot(value)
        if not isinstance(value, (TracedTensor, Buffer, Computed)):
            return None
        address_of = Tensor.data_ptr if isinstance(value, Buffer) else address
        self._addresses.append((slot := self._frame.add(), self._slot(value), address_of))
        return slot

    def _slot(self, value: Any) -> int:
        """The slot of an input or of something that the launch makes, which this schedules."""
        if isinstance(value, (TracedTensor, Passed)):
            return self._picked_slot(value.position)
        if value not in self._slots:
            self._slots[value] = slot = self._frame.add()
            if isinstance(value, Computed):
                self._compute(slot, value)
            elif value.into is not None:
                self._write_into(slot, value)
            else:
                self._allocations.append((slot, _layout(value)))
                if value.source is not None:
                    self._copy(slot, value.source)
        return self._slots[value]

    def _picked_slot(self, path: Path) -> int:
        if path not in self._slots:
            parent = self._picked_slot(path[:-1])
            self._slots[path] = self._frame.add()
            self._picks.append((self._slots[path], parent, path[-1]))
        return self._slots[path]

    def _copy(self, slot: int, source: Any) -> None:
        origin = self._slot(source)
        chores = self._before if isinstance(source, TracedTensor) else self._after
        chores.append(lambda held: held[slot].copy_(held[origin].detach()))

    def _compute(self, slot: int, computed: Computed) -> None:
        def variable(value: Any) -> int | None:
            is_named = isinstance(value, (TracedTensor, Passed, Buffer, Computed))
            return self._slot(value) if is_named else None

        function, arguments = computed.function, nest(self._frame, computed.arguments, variable)

        def compute(held: Held) -> None:
            with compat.BelowAutograd():
                held[slot] = function(*arguments(held))

        self._computing.append(compute)

    def _write_into(self, slot: int, buffer: Buffer) -> None:
        out, layout, allocate = self._slot(buffer.into), _layout(buffer), self._allocate
        inputs = [x for x in self._tensors if x is not buffer.into]
        others = getter([*map(self._slot, inputs)])
        allowed = [[x in each for x in inputs] for each in (buffer.may_be, buffer.may_overlap)]

        def prepare(held: Held) -> None:
            is_ready = writing.make_ready(held[out], layout, others(held), *allowed)
            held[slot] = held[out] if is_ready else allocate(*layout).copy_(held[out])

        def deliver(held: Held) -> None:
            if held[slot] is not held[out]:
                held[slot] = held[out].copy_(held[slot])

        self._before.append(prepare)
        self._after.append(deliver)


# Inductor allocates on a GPU the same way. It skips the dispatcher, and also the kernel that
# deterministic mode launches to fill new memory.
_ALLOCATORS: dict[str, Callable[..., Tensor]] = {
    "cuda": compat.empty_strided_cuda,
    "cpu": lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device="cpu"),
}


def _layout(buffer: Buffer) -> Layout:
    return tuple(buffer.shape), tuple(buffer.strides), buffer.dtype


def _packed(constant: Any) -> Any:
    """Converts a constant argument for tvm-ffi once, so that each launch does not have to."""
    if not isinstance(constant, tuple):
        return constant
    import tvm_ffi  # A process whose calls are all declined need not load it.

    return tvm_ffi.convert(tuple(constant))
