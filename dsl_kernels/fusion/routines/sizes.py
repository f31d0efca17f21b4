"""The sizes that traced code sees, which are the trial's and not the call's.

Code that tests one against a number of its own could take another branch in a real call. So a size,
and whatever is computed from one, is an integer that notices.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dsl_kernels.fusion.spies import StandIn
from dsl_kernels.fusion.symbols import Tried, is_symbol
from dsl_kernels.fusion.tape import Mismatch

_TESTS = "eq", "ne", "lt", "le", "gt", "ge"
_DIVISIONS = "floordiv", "truediv", "mod"
_CUTS = "sub", *_DIVISIONS
"""With these, as in `size // 8`, a test against 0 or 1 can stand for one against any number."""


class Meeting(NamedTuple):
    """Two sizes that the code has compared, or else divided."""

    is_test: bool
    first: Watched
    second: Watched


class Watched(Tried):
    noted: list[Any]
    """Gets the numbers that a length is cut by, which a trial must exceed, and each `Meeting`."""
    is_length: bool
    """False for a batch, or a number of heads or channels, which no trial makes large."""

    @classmethod
    def of(cls, value: int, noted: list[Any], *, is_length: bool = True) -> Watched:
        size = cls(value)
        size.noted, size.is_length = noted, is_length
        return size

    def like(self, value: Any) -> Any:
        return self.of(value, self.noted, is_length=self.is_length) if type(value) is int else value

    def __neg__(self) -> Any:
        return self.like(-int(self))

    __hash__ = int.__hash__


def _operator(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Watched, other: Any) -> Any:
        other = other.value() if is_symbol(other) else other
        if isinstance(other, Watched):
            if name in (*_TESTS, *_DIVISIONS):
                self.noted.append(Meeting(name in _TESTS, self, other))
            other = int(other)
        elif type(other) not in (int, float, bool):
            return NotImplemented
        elif abs(other) > 1 and name in (*_TESTS, *_CUTS):
            if name in _TESTS or not self.is_length:
                raise Mismatch(f"it may change course at a size of {other}")
            self.noted.append(other)
        operands = int(self), other
        return self.like(getattr(operator, name)(*operands[:: -1 if is_reflected else 1]))

    return method


for _name in *_TESTS, *_CUTS, "add", "mul":
    setattr(Watched, f"__{_name}__", _operator(_name, False))
    if _name not in _TESTS:
        setattr(Watched, f"__r{_name}__", _operator(_name, True))


def builtins_for(noted: list[Any]) -> dict[Any, Callable[..., Any]]:
    """In place of the built-ins that would give a size, or a loop's index, as a plain integer."""

    def watched_range(*bounds: Any) -> Any:
        size = next((each for each in bounds if isinstance(each, Watched)), None)
        return range(*bounds) if size is None else [*map(size.like, range(*bounds))]

    def watched_enumerate(items: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
        return ((Watched.of(at, noted), each) for at, each in enumerate(items, start))

    def watched_len(value: Any) -> int:
        return value.shape[0] if type(value) is StandIn else len(value)

    return {range: watched_range, enumerate: watched_enumerate, len: watched_len}
