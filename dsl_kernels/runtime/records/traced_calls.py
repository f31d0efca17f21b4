"""Stand-ins for a call's arguments, to pass to an op's policy and to its launch record."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import SymFloat, SymInt, Tensor

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.handles import address
from dsl_kernels.runtime.records.tracing import Trace, TracedFloat, exact

Arguments = tuple[list[Any], dict[str, Any]]
Path = tuple[int, ...]
"""The indices that lead to a value, from a call's positional and then its keyword arguments."""


class TracedTensor:
    """A stand-in tensor with traced sizes and strides.

    It exposes only what a native signature holds, so a bracket cannot depend on anything else.
    """

    real: Tensor | None = None
    """The call's own tensor, if the answer is for a single signature and so nothing is traced."""

    def __init__(
        self, tensor: Any, numbers: Sequence[Any], position: Any = 0, offset: Any = None
    ) -> None:
        self.position = position
        """Its place among the call's tensors, or for a Python launch, its `Path`."""
        self.misalignment = misalignment(tensor) if offset is None else offset
        """How many bytes past a multiple of 16 its address is."""
        self.ndim, self.dtype, self.device = len(tensor.shape), tensor.dtype, tensor.device
        self.requires_grad = tensor.requires_grad
        self.shape: tuple[Any, ...] = tuple(numbers[: self.ndim])
        self._strides: tuple[Any, ...] = tuple(numbers[self.ndim :])

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        dense = 1
        for size, stride in zip(reversed(self.shape), reversed(self._strides), strict=True):
            if stride != dense and size != 1:
                return not self.numel()
            dense *= size
        return True


def misalignment(tensor: Any) -> int:
    """How many bytes past a multiple of 16 a tensor starts. It takes a stand-in too."""
    if type(tensor) is TracedTensor:
        offset: int = tensor.misalignment
        return offset
    if type(tensor) in (compat.FakeTensor, compat.FunctionalTensor) and type(tensor) is not Tensor:
        return hint(tensor.storage_offset()) * tensor.element_size() % 16
    return address(tensor) % 16


def hint(number: Any) -> Any:
    """A symbolic number's value in the run that is being compiled, read without adding a guard."""
    return number.node.hint if isinstance(number, (SymInt, SymFloat)) else number


class Passed:
    """A number among a call's arguments. Where a record names it, each call's own value is used."""

    position: Path


class PassedInt(Passed, int):
    pass


class PassedFloat(Passed, float):
    pass


def located_call(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Arguments, list[TracedTensor]]:
    """Stand-ins with plain sizes that know their paths, and a list of those that are tensors."""
    tensors: list[TracedTensor] = []
    given = _located([*args, *kwargs.values()], (), tensors)
    return (given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True))), tensors


def _located(value: Any, path: Path, tensors: list[TracedTensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(_with_plain_sizes(value, path))
        return tensors[-1]
    if isinstance(value, (tuple, list)):
        return _like(value, [_located(each, (*path, i), tensors) for i, each in enumerate(value)])
    if isinstance(number := hint(value), (int, float)) and type(number) is not bool:
        value = (PassedInt if isinstance(number, int) else PassedFloat)(number)
        value.position = path
    return value


def traced_call(
    trace: Trace, places: Mapping[str, range], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    """The call's arguments, with tensors and numbers replaced by traced stand-ins.

    `places` maps each of the overload's parameters to its range of the trace's inputs.
    """
    positions = itertools.count()

    def stand_in(value: Any, numbers: Iterator[Any]) -> Any:
        if isinstance(value, Tensor):
            own = [*itertools.islice(numbers, 2 * value.ndim)]
            return TracedTensor(value, own, next(positions))
        if type(value) is list:
            return [stand_in(each, numbers) for each in value]
        if type(value) is float:
            return TracedFloat(next(numbers), value)
        return next(numbers) if type(value) is int else value

    def parameter(name: str, value: Any) -> Any:
        numbers = (trace.inputs[each] for each in places[name])
        value = stand_in(value, numbers)
        # The op sees any other value untraced, or as a default that the dispatcher left out, so the
        # trace must require its exact numbers.
        for number in numbers:
            exact(number)
        return value

    return _by_parameter(parameter, list(places), args, kwargs)


def exact_call(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Arguments:
    """The call's arguments, with each tensor replaced by a stand-in that has plain sizes."""
    positions = itertools.count()

    def stand_in(name: str, value: Any) -> Any:
        if type(value) is list:
            return [stand_in(name, each) for each in value]
        return _with_plain_sizes(value, next(positions)) if isinstance(value, Tensor) else value

    return _by_parameter(stand_in, parameters, args, kwargs)


def _with_plain_sizes(tensor: Tensor, position: Any) -> TracedTensor:
    numbers = *tensor.shape, *tensor.stride()
    found = TracedTensor(
        tensor, numbers if type(tensor) is Tensor else [*map(hint, numbers)], position
    )
    found.real = tensor
    return found


def _like(container: Any, items: list[Any]) -> Any:
    if hasattr(container, "_make"):
        return container._make(items)
    return items if isinstance(container, list) else tuple(items)


def _by_parameter(
    function: Callable[[str, Any], Any],
    parameters: Sequence[str],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Arguments:
    """Maps every parameter in the schema's order, and returns those that were passed, as passed."""
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    mapped = {name: function(name, given.get(name)) for name in parameters}
    return list(mapped.values())[: len(args)], {name: mapped[name] for name in kwargs}
