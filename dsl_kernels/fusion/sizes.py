"""Symbolic batch sizes for tracing. Real calls have other sizes, so none may become a constant."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from dsl_kernels.fusion.tape import Step

_DEPENDS = "it depends on the size of the batch"


class Recorder(Protocol):
    def size(self, function: Callable[..., int], *args: Any) -> Size: ...
    def refuse(self, reason: str) -> NoReturn: ...


class Size(int):
    """A traced batch size. Arithmetic on it is recorded on the tape.

    A comparison is allowed only if it gives the same answer for every batch that shares the trace.
    """

    step: Step
    recorder: Recorder

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self != 0

    @property
    def is_derived(self) -> bool:
        return self.step.function is not size_of


def size_of(tensor: Any, dim: int) -> int:
    return tensor.shape[dim]


def _arithmetic(function: Callable[..., int], is_reflected: bool) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int):
            self.recorder.refuse(_DEPENDS)
        return self.recorder.size(function, *((other, self) if is_reflected else (self, other)))

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        is_settled = not other.is_derived if isinstance(other, Size) else other in (0, 1)
        if self.is_derived or not is_settled:
            self.recorder.refuse(_DEPENDS)
        return getattr(int, name)(self, other)

    return method


for _name in "add", "sub", "mul", "floordiv":
    setattr(Size, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Size, f"__{_name}__", _comparison(f"__{_name}__"))
for _name in "int float neg mod divmod pow truediv rtruediv rmod and rshift lshift".split():  # noqa: SIM905
    setattr(Size, f"__{_name}__", lambda self, *_: self.recorder.refuse(_DEPENDS))
