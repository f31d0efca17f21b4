"""Symbolic batch sizes for tracing. Real calls have other sizes, so none may become a constant."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NoReturn, Protocol

import torch

from dsl_kernels.fusion.tape import Step

DEPENDS = "it depends on the size of the batch"


class Recorder(Protocol):
    size_readers: set[tuple[CodeType, int]]
    """The instructions that took a size's value, and were not calls of a PyTorch function."""

    def combine(self, function: Any, tensor: torch.Tensor, size: Size) -> torch.Tensor: ...
    def size(self, function: Callable[..., int], *args: Any) -> Size: ...
    def refuse(self, reason: str) -> NoReturn: ...


class Size:
    """A traced batch size. Arithmetic on it is recorded on the tape.

    A comparison is allowed only if it gives the same answer for every batch that shares the trace.
    It only poses as an `int`, since `range`, `math.log` and a float's operators would read the
    value of a subclass without asking it.
    """

    __class__ = int  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, step: Step, recorder: Recorder, *, is_derived: bool) -> None:
        self.step, self.recorder, self.is_derived = step, recorder, is_derived

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """PyTorch reads an argument's value before the tracer sees the call, which is harmless."""
        self.recorder.size_readers.add(caller())
        return self.step.result


class Shape(tuple[Any, ...]):
    """Poses as a `torch.Size`, which can hold only integers."""

    __class__ = torch.Size  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


def size_of(tensor: Any, dim: int) -> int:
    return tensor.shape[dim]


def caller() -> tuple[CodeType, int]:
    """The instruction that called the function that calls this one."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


def _arithmetic(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            function = getattr(torch.Tensor, f"__{name}__" if is_reflected else f"__r{name}__")
            return self.recorder.combine(function, other, self)
        if not isinstance(other, int) or name == "truediv":
            self.recorder.refuse(DEPENDS)
        operands = (other, self) if is_reflected else (self, other)
        return self.recorder.size(getattr(operator, name), *operands)

    return method


def _comparison(function: Callable[[int, int], bool]) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> bool:
        is_size = type(other) is Size
        if self.is_derived or (other.is_derived if is_size else other not in (0, 1)):
            self.recorder.refuse(DEPENDS)
        return function(self.step.result, other.step.result if is_size else other)

    return method


_REFUSED = "int float neg pos abs round mod rmod divmod rdivmod pow rpow and rshift lshift"

for _name in "add", "sub", "mul", "floordiv", "truediv":
    setattr(Size, f"__{_name}__", _arithmetic(_name, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, True))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in _REFUSED.split():
    setattr(Size, f"__{_name}__", lambda self, *_: self.recorder.refuse(DEPENDS))
