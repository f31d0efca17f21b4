"""Numbers that differ between the calls that share a trace, so that none may become a constant.

They only pose as numbers, since `range`, `math.log` and a float's operators would read the value
of a subclass without asking it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsl_kernels.fusion.tape import Action, Mismatch

if TYPE_CHECKING:
    from dsl_kernels.fusion.tracing import Recorder

DEPENDS = "it depends on the size of the batch"

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "truediv": "/"}
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Tried(int):
    """A size in a trace that unrolls its loops. It is true of that trace alone."""


class Symbol:
    def __init__(self, action: Action, recorder: Recorder) -> None:
        self.action, self.recorder = action, recorder

    def value(self) -> Any:
        """The number itself, if a guard can hold real calls to it."""
        raise NotImplementedError

    def combine(self, name: str, a: Any, b: Any) -> Any:
        raise NotImplementedError

    def compare(self, name: str, other: Any) -> bool:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.action.result)

    def __bool__(self) -> bool:
        return self.compare("ne", 0)

    def __getattr__(self, name: str) -> Any:
        getattr(self.action.result, name)
        return getattr(self.value(), name)


class Scalar(Symbol):
    """A number that the call passes, such as a count of tokens."""

    def value(self) -> Any:
        self.recorder.guards.equal(self.source, self.action.result)
        return self.action.result

    @property
    def source(self) -> str:
        return str(self.action.source)

    def combine(self, name: str, a: Any, b: Any) -> Any:
        if self.recorder.unrolls:  # The other number may be a size, which no guard can name.
            return getattr(operator, name)(*(x.value() if is_symbol(x) else x for x in (a, b)))
        source = f"({self._text(a)} {_SIGNS[name]} {self._text(b)})"
        return self.recorder.scalar(getattr(operator, name)(concrete(a), concrete(b)), source)

    def compare(self, name: str, other: Any) -> bool:
        if self.recorder.unrolls:
            return bool(self.combine(name, self, other))
        outcome = bool(getattr(operator, name)(self.action.result, concrete(other)))
        self.recorder.guards.require(f"{self.source} {_ORDERS[name]} {self._text(other)}", outcome)
        return outcome

    def _text(self, number: Any) -> str:
        if type(number) is Size:
            raise Mismatch(DEPENDS)
        return number.source if type(number) is Scalar else self.recorder.guards.constant(number)


class Size(Symbol):
    """A size of the batch. Arithmetic on it is recorded on the tape."""

    is_derived = True
    """False for a dimension's own size, which is then known to be more than 1."""

    def value(self) -> Any:
        raise Mismatch(DEPENDS)

    def combine(self, name: str, a: Any, b: Any) -> Any:
        a, b = (each.value() if type(each) is Scalar else each for each in (a, b))
        if name == "truediv" or float in (type(a), type(b)):
            raise Mismatch(DEPENDS)
        return self.recorder.size(getattr(operator, name), a, b)

    def compare(self, name: str, other: Any) -> bool:
        if type(other) is Size and not (self.is_derived or other.is_derived):
            a, b = (self.recorder.batch.source_of(each.action) for each in (self, other))
            outcome = bool(getattr(operator, name)(self.action.result, other.action.result))
            self.recorder.guards.require(f"{a} {_ORDERS[name]} {b}", outcome)
            return outcome
        if self.is_derived or type(other) is not int or other not in (0, 1):
            raise Mismatch(DEPENDS)
        return bool(getattr(operator, name)(2, other))


def size_of(tensor: Any, dim: int) -> int:
    return tensor.shape[dim]


def is_symbol(value: Any) -> bool:
    return type(value) in (Size, Scalar)


def concrete(value: Any) -> Any:
    return value.action.result if is_symbol(value) else value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool, Size, Scalar) or issubclass(type(value), Tried)


def _arithmetic(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Symbol, other: Any) -> Any:
        a, b = (other, self) if is_reflected else (self, other)
        if not _is_number(other):
            return NotImplemented
        return (other if type(other) is Size else self).combine(name, a, b)

    return method


def _comparison(name: str) -> Callable[..., Any]:
    return lambda self, other: self.compare(name, other) if _is_number(other) else NotImplemented


def _of_value(name: str) -> Callable[..., Any]:
    def method(self: Symbol, *args: Any) -> Any:
        args = tuple(each.value() if is_symbol(each) else each for each in args)
        return getattr(self.value(), name)(*args)

    return method


_OF_VALUE = """index int float neg pos abs round floor ceil trunc mod rmod divmod rdivmod pow rpow
    and or rshift lshift hash str repr format"""

for _name in _SIGNS:
    setattr(Symbol, f"__{_name}__", _arithmetic(_name, False))
    setattr(Symbol, f"__r{_name}__", _arithmetic(_name, True))
for _name in _ORDERS:
    setattr(Symbol, f"__{_name}__", _comparison(_name))
for _name in _OF_VALUE.split():
    setattr(Symbol, f"__{_name}__", _of_value(f"__{_name}__"))
