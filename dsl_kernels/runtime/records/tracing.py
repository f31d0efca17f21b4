"""Numbers that record what is done with them, so that one run of a policy covers many sizes.

Arithmetic on a `TracedInt` becomes a step that the native hook can repeat, and a comparison becomes
a requirement. Any sizes that meet all of a trace's requirements take the same path through the
policy, and so have the same answer. Any other use of the number requires its exact value.
"""

from __future__ import annotations

import enum
import math
import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any


class Operation(enum.IntEnum):
    """In the order of `steps.h`."""

    CONSTANT = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    BIT_LENGTH = enum.auto()
    REQUIRE_EQUAL = enum.auto()
    REQUIRE_UNEQUAL = enum.auto()
    REQUIRE_LESS = enum.auto()
    REQUIRE_AT_MOST = enum.auto()


class Trace:
    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = [TracedInt(self, place, value) for place, value in enumerate(values)]
        self.steps: dict[tuple[int, int, int], int] = {}
        """Maps each step to the register that it fills, in order of execution."""
        self.register(0)  # Add one step, since C++ takes an empty list of steps to mean no trace.

    def register(self, number: int | TracedInt) -> int:
        if isinstance(number, TracedInt):
            return number.register
        return self._add((Operation.CONSTANT, operator.index(number), 0))

    def add(self, operation: Operation, left: int | TracedInt, right: int | TracedInt) -> int:
        return self._add((operation, self.register(left), self.register(right)))

    def _add(self, step: tuple[int, int, int]) -> int:
        return self.steps.setdefault(step, len(self.inputs) + len(self.steps))


ARITHMETIC: dict[int, Callable[[Any, Any], Any]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.floordiv,
    Operation.REMAINDER: operator.mod,
    Operation.SHIFT_LEFT: operator.lshift,
    Operation.SHIFT_RIGHT: operator.rshift,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.BIT_LENGTH: lambda number, _: number.bit_length(),
}
REQUIREMENTS: dict[int, Callable[[Any, Any], Any]] = {
    Operation.REQUIRE_EQUAL: operator.eq,
    Operation.REQUIRE_UNEQUAL: operator.ne,
    Operation.REQUIRE_LESS: operator.lt,
    Operation.REQUIRE_AT_MOST: operator.le,
}

Method = Callable[["TracedInt", Any], Any]


def _arithmetic(how: Operation | Callable[..., Any]) -> tuple[Method, Method]:
    """An operator's method and its reflected method.

    `how` is an `Operation`, or a plain function for an operator that C++ has no step for.
    """
    operation, function = (how, ARITHMETIC[how]) if isinstance(how, Operation) else (None, how)

    def apply(trace: Trace, left: Any, right: Any) -> Any:
        if operation is None or not _are_integers(left, right):
            return _exactly(function, left, right)
        try:
            value = function(_value(left), _value(right))
        # A policy may catch this error, so the trace must require the values that raised it.
        except (ArithmeticError, ValueError):
            return _exactly(function, left, right)
        return TracedInt(trace, trace.add(operation, left, right), value)

    return (
        lambda self, other: apply(self.trace, self, other),
        lambda self, other: apply(self.trace, other, self),
    )


def _comparison(function: Callable[[Any, Any], bool]) -> Method:
    is_equality = function in (operator.eq, operator.ne)

    def compare(self: TracedInt, other: Any) -> Any:
        if not _are_integers(self, other):
            return _exactly(function, self, other)
        a, b = self.value, _value(other)
        if is_equality:
            step = Operation.REQUIRE_EQUAL if a == b else Operation.REQUIRE_UNEQUAL, self, other
        else:
            # Record any ordering comparison as the fact that held: `a < b` or `a <= b`.
            low, high = (self, other) if function in (operator.lt, operator.ge) else (other, self)
            is_less = _value(low) < _value(high)
            step = (
                (Operation.REQUIRE_LESS, low, high)
                if is_less
                else (Operation.REQUIRE_AT_MOST, high, low)
            )
        self.trace.add(*step)
        return function(a, b)

    return compare


class TracedInt:
    """A traced integer. It does not subclass `int`, which C code could read untraced."""

    __slots__ = "register", "trace", "value"

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    __add__, __radd__ = _arithmetic(Operation.ADD)
    __sub__, __rsub__ = _arithmetic(Operation.SUBTRACT)
    __mul__, __rmul__ = _arithmetic(Operation.MULTIPLY)
    __floordiv__, __rfloordiv__ = _arithmetic(Operation.DIVIDE)
    __mod__, __rmod__ = _arithmetic(Operation.REMAINDER)
    __lshift__, __rlshift__ = _arithmetic(Operation.SHIFT_LEFT)
    __rshift__, __rrshift__ = _arithmetic(Operation.SHIFT_RIGHT)
    __and__, __rand__ = _arithmetic(Operation.AND)
    __or__, __ror__ = _arithmetic(Operation.OR)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    # Unhashable: as a cache key it could outlive its trace, and be read by later calls.
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return self.__rsub__(0)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def bit_length(self) -> TracedInt:
        register = self.trace.add(Operation.BIT_LENGTH, self, self)
        return TracedInt(self.trace, register, self.value.bit_length())

    def __index__(self) -> int:
        self.trace.add(Operation.REQUIRE_EQUAL, self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, how: str) -> str:
        return format(int(self), how)


def _float_comparison(function: Callable[[Any, Any], bool]) -> Callable[[TracedFloat, Any], Any]:
    def compare(self: TracedFloat, other: Any) -> Any:
        # Floats from 0.0 to infinity are in the order of their bits.
        is_ordered = (
            type(other) in (int, float) and 0 <= other <= math.inf and float(other) == other
        )
        if is_ordered and 0 <= self.bits <= bits_of(math.inf):
            return function(self.bits, bits_of(abs(other)))
        return _exactly(function, self, other)

    return compare


class TracedFloat:
    """A traced float. A kernel can take it and a policy can compare it, whatever its value."""

    __slots__ = "bits", "value"

    def __init__(self, bits: TracedInt, value: float) -> None:
        self.bits, self.value = bits, value

    __eq__, __ne__ = _float_comparison(operator.eq), _float_comparison(operator.ne)
    __lt__, __le__ = _float_comparison(operator.lt), _float_comparison(operator.le)
    __gt__, __ge__ = _float_comparison(operator.gt), _float_comparison(operator.ge)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __float__(self) -> float:
        exact(self.bits)
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(float(self), name)


def _on_the_exact_float(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(float(self), name)(*map(exact, others))


for _name in "add sub mul truediv floordiv mod pow".split():  # noqa: SIM905
    setattr(TracedFloat, f"__{_name}__", _on_the_exact_float(f"__{_name}__"))
    setattr(TracedFloat, f"__r{_name}__", _on_the_exact_float(f"__r{_name}__"))
for _name in "neg abs int round hash repr format".split():  # noqa: SIM905
    setattr(TracedFloat, f"__{_name}__", _on_the_exact_float(f"__{_name}__"))


def bits_of(number: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits


def exact(value: Any) -> Any:
    """The plain value of a possibly traced number. The trace then requires exactly that value."""
    if isinstance(value, TracedFloat):
        return float(value)
    return int(value) if isinstance(value, TracedInt) else value


def _are_integers(left: Any, right: Any) -> bool:
    return isinstance(left, (TracedInt, int)) and isinstance(right, (TracedInt, int))


def _value(number: int | TracedInt) -> int:
    return number.value if isinstance(number, TracedInt) else number


def _exactly(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not all(
        isinstance(each, (TracedInt, TracedFloat, numbers.Number)) for each in (left, right)
    ):
        return NotImplemented
    return function(exact(left), exact(right))
