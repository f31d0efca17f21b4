"""Makes sure that a trace of a small batch also describes the large ones that it stands for."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import examples
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.simulation import Simulation
from dsl_kernels.fusion.symbols import DEPENDS, size_of
from dsl_kernels.fusion.tape import Action, Kind, Layout, Mismatch, Tape
from dsl_kernels.fusion.vocabulary import CUTS, RESHAPES, SPLITS

_LEAST_WIDTH = 4


class Batch:
    """The stand-in sizes of one trace.

    Sizes of 0 and 1 stay as they are. The others keep their order, and equal ones stay equal.
    `free(tensor)` are the dimensions whose sizes may change from call to call.
    """

    def __init__(
        self, tensors: Iterable[Tensor], free: Callable[[Tensor], Iterable[int]] = examples.leading
    ) -> None:
        sizes = {each.shape[dim] for each in tensors for dim in free(each)} - {0, 1}
        self._free = free
        self._small = dict(zip(sorted(sizes), examples.SMALL_SIZES, strict=False))
        self._sources: dict[int, str] = {}
        self._compared: set[Action] = set()
        self.dims: dict[Action, dict[int, int]] = {}
        """The batch dimensions of each argument, and their stand-in sizes."""
        self.revealed: set[tuple[Action, int]] = set()
        """The dimensions whose sizes the function was given as plain integers."""

    def shrink(self, action: Action, tensor: Tensor) -> Layout:
        sizes = ((dim, tensor.shape[dim]) for dim in self._free(tensor))
        self.dims[action] = {dim: self._small[size] for dim, size in sizes if size in self._small}
        return examples.with_sizes(Layout.of(tensor), self.dims[action])

    def guard(self, action: Action, tensor: Tensor, guards: Guards) -> None:
        """Requires a tensor that would shrink to the same stand-in, but for the sizes' order."""
        name, layout, dims = action.source, action.result, self.dims[action]
        sizes = guards.unpack(f"{name}.shape", len(layout.shape))
        for dim, size in enumerate(layout.shape):
            if dim not in dims:
                guards.require(f"{sizes[dim]} == {size}")
            elif (known := self._sources.setdefault(size, sizes[dim])) == sizes[dim]:
                guards.require(f"{known} > 1")
            else:
                guards.require(f"{sizes[dim]} == {known}")
        guard_order(str(name), layout.order, tensor, guards)

    def source_of(self, size: Action) -> str:
        """Where a real call finds the argument's size that `size` is taken to be."""
        if size.result not in self._sources:
            raise Mismatch(DEPENDS)
        self._compared.add(size)
        return self._sources[size.result]

    def resize(self, tape: Tape, devices: dict[Action, torch.device]) -> None:
        """Runs the tape on a batch of other sizes, to fill in `resized` and `varying`."""
        # No constant can divide both a product of the stand-in primes and one of these.
        others = {size: 2 << place for place, size in enumerate(sorted(self._sources))}
        simulation, values, cut = Simulation(), dict[Action, Any](), set[Action]()
        for action in tape.actions:
            if action.kind is Kind.ARGUMENT:
                dims = {dim: others[size] for dim, size in self.dims[action].items()}
                layout = examples.with_sizes(action.result, dims)
                value = simulation.given(examples.zeros(layout, devices[action]))
            elif action.kind is Kind.HELD:
                value = simulation.given(examples.blank(action.result, devices[action]))
            elif action.function is None:
                value = action.result
            else:
                value = _run(simulation, action, values)
            values[action] = value
            action.resized = Layout.of(value) if isinstance(value, Tensor) else value
            if _is_cut(action) or not cut.isdisjoint(action.inputs):
                cut.add(action)
            action.varying = _varying(action, action in cut)
            if action.name in SPLITS and _along(action) & action.operands[0].varying:
                raise Mismatch("it takes its batch in pieces")
            if isinstance(value, tuple):
                action.resized = None
        if any(dim in action.varying for action, dim in self.revealed):
            raise Mismatch(DEPENDS)
        if any(size.resized != others[size.result] for size in self._compared):
            raise Mismatch(DEPENDS)


def check_uniform(action: Action) -> None:
    """Raises `Mismatch` unless the action treats all of the batch alike, whatever its size.

    `x[:, :4096]` or `x.roll(3, 1)` may have no effect on a small batch, so no probe would see it.
    """
    if action.operands and _along(action) & action.operands[0].varying:
        raise Mismatch("it treats a part of the batch differently")
    sizes = [each for each in action.inputs if each.kind is Kind.NUMBER and each.varying]
    if sizes and not (action.name in RESHAPES and all(map(_is_product, sizes))):
        raise Mismatch(DEPENDS)


def may_cut_the_batch(action: Action) -> bool:
    """Whether the action slices a leading dimension. It needs no `varying`."""
    return action.name in CUTS and bool(_along(action) - {len(action.operands[0].result.shape) - 1})


def _run(simulation: Simulation, action: Action, values: dict[Action, Any]) -> Any:
    try:
        return simulation.run(action, lambda x: values[x] if type(x) is Action else x)
    except (RuntimeError, IndexError, ZeroDivisionError):
        raise Mismatch(DEPENDS) from None


def _is_cut(action: Action) -> bool:
    """Whether its result may be the same for two small batches, and yet not for a large one."""
    if action.function is operator.floordiv:
        return any(each.varying for each in action.inputs)
    return action.name in CUTS and bool(_along(action) & action.operands[0].varying)


def _varying(action: Action, is_cut: bool) -> frozenset[int]:
    if action.kind is Kind.NUMBER:
        if action.function is size_of:
            return frozenset([0] if action.args[1] in action.args[0].varying else [])
        return frozenset().union(*(each.varying for each in action.inputs))
    if action.result is None:
        return action.operands[0].varying
    ours, theirs = action.result.shape, action.resized.shape
    if len(ours) != len(theirs):
        raise Mismatch(DEPENDS)
    return frozenset(
        dim
        for dim, size in enumerate(ours)
        if size != theirs[dim] or (is_cut and (dim < len(ours) - 1 or size < _LEAST_WIDTH))
    )


def _is_product(size: Action) -> bool:
    if size.function is operator.mul:
        return all(map(_is_product, size.inputs))
    return size.function is size_of or not size.varying


def _along(action: Action) -> set[int]:
    """The dimensions of its first operand in which the action picks elements by their places."""
    if action.name not in CUTS and action.name not in ("roll", "setitem"):
        return set()
    rank = len(action.operands[0].result.shape)
    if action.name in ("getitem", "setitem"):
        given = action.args[1] if isinstance(action.args[1], tuple) else action.args[1:2]
        if any(type(each) in (bool, list, Action) for each in given):
            return set(range(rank))
        index = [each for each in given if each is not None]
        if ... in index:
            place = index.index(...)
            index[place : place + 1] = [slice(None)] * (rank - len(index) + 1)
        return {dim for dim, each in enumerate(index) if each != slice(None)}
    place = 1 if action.name in ("unbind", "narrow", "select") else 2
    named = [action.kwargs[key] for key in ("dim", "dims", "axis") if key in action.kwargs]
    default = () if action.name == "roll" else 0
    found: Any = [*action.args[place:], *named, default][0]
    dims = [found] if type(found) is int else found
    return {dim % rank for dim in dims} if dims else set(range(rank))


def guard_order(source: str, order: tuple[int, ...], tensor: Tensor, guards: Guards) -> None:
    """Requires that these dimensions lie in memory in this order, as `tensor`'s do."""
    if len(order) > 1 and tensor.is_contiguous():
        guards.require(f"{source}.is_contiguous()")
    elif len(order) > 1:
        strides = guards.unpack(f"{source}.stride()", tensor.ndim)
        for slow, fast in itertools.pairwise(order):
            guards.require(f"{strides[slow]} {'>=' if slow < fast else '>'} {strides[fast]}")
