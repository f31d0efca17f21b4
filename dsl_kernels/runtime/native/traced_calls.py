"""Stand-ins for a call's arguments, with traced sizes, to pass to an op's policy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dsl_kernels.runtime.dispatch.tensors import address
from dsl_kernels.runtime.native.tracing import Trace, exact


class TracedTensor:
    """A stand-in tensor with traced sizes and strides.

    It exposes only what a native signature holds, so a rung cannot depend on anything else.
    """

    real: Tensor | None = None
    """The call's own tensor, if the answer is for a single signature and so nothing is traced."""

    def __init__(
        self, tensor: Any, numbers: Sequence[Any], position: int = 0, misalignment: Any = None
    ) -> None:
        self.position = position
        """Its place among the overload's arguments."""
        self.misalignment = address(tensor) % 16 if misalignment is None else misalignment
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


def traced_call(
    trace: Trace,
    places: Mapping[str, range],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, with tensors and integers replaced by traced stand-ins.

    `places` maps each of the overload's parameters to its range of the trace's inputs.
    """
    given = dict(zip(places, args, strict=False)) | dict(kwargs)
    for position, (name, place) in enumerate(places.items()):
        numbers, value = [trace.inputs[each] for each in place], given.get(name)
        if isinstance(value, Tensor):
            given[name] = TracedTensor(value, numbers, position)
        elif type(value) is int:
            (given[name],) = numbers
        elif type(value) is list and all(type(each) is int for each in value):
            given[name] = numbers
        # The op sees this value untraced, or as a default that the dispatcher left out, so the
        # trace must require its exact numbers.
        else:
            for number in numbers:
                exact(number)
    return _as_passed(given, args, kwargs)


def exact_call(
    parameters: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, with each tensor replaced by a stand-in that has plain sizes."""
    given = dict(zip(parameters, args, strict=False)) | dict(kwargs)
    for position, name in enumerate(parameters):
        if isinstance(value := given.get(name), Tensor):
            given[name] = TracedTensor(value, (*value.shape, *value.stride()), position)
            given[name].real = value
    return _as_passed(given, args, kwargs)


def _as_passed(
    given: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    return list(given.values())[: len(args)], {name: given[name] for name in kwargs}
