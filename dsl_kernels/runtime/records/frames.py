"""Numbers the values that a record names, so that repeating it only fills the slots of a list."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

Held = list[Any]
"""One call's values, by slot."""

_CONSTANTS = frozenset([int, float, bool, str])


class Frame:
    """The slots of one kind of call."""

    def __init__(self) -> None:
        self.blank: Held = []
        """What each call starts from: the constants, and None in the other slots."""

    def add(self, value: Any = None) -> int:
        self.blank.append(value)
        return len(self.blank) - 1


def nest(
    frame: Frame,
    arguments: Sequence[Any],
    variable: Callable[[Any], int | None],
    constant: Callable[[Any], Any] | None = None,
) -> Callable[[Held], Sequence[Any]]:
    """A function that rebuilds nested arguments from a frame, but for the tuples of constants.

    `variable(value)` gives a leaf's slot, or None if the leaf is the same in every call.
    `constant` converts each constant once. Without it, containers also keep their types.
    """
    nesting = _Nesting(frame, variable, constant)
    outer, inner = nesting.getter(arguments, [*map(nesting.slot, arguments)]), nesting.inner
    if not inner:
        return outer

    def rebuild(held: Held) -> Sequence[Any]:
        for slot, items in inner:
            held[slot] = items(held)
        return outer(held)

    return rebuild


class _Nesting:
    def __init__(
        self,
        frame: Frame,
        variable: Callable[[Any], int | None],
        constant: Callable[[Any], Any] | None,
    ) -> None:
        self._frame, self._variable, self._constant = frame, variable, constant
        self.inner: list[tuple[int, Callable[[Held], Any]]] = []

    def slot(self, value: Any) -> int | None:
        if type(value) in _CONSTANTS:
            return None
        if not isinstance(value, (tuple, list)):
            return self._variable(value)
        if _CONSTANTS.issuperset(map(type, value)):
            return None
        slots = [*map(self.slot, value)]
        if slots.count(None) == len(slots):
            return None
        items = self.getter(value, slots)
        make = getattr(value, "_make", type(value))
        rebuild = items if self._constant else lambda held: make(items(held))
        self.inner.append((self._frame.add(), rebuild))
        return self.inner[-1][0]

    def getter(self, values: Sequence[Any], slots: list[int | None]) -> Callable[[Held], Any]:
        add, convert = self._frame.add, self._constant or (lambda value: value)
        pairs = zip(values, slots, strict=True)
        return getter([add(convert(value)) if slot is None else slot for value, slot in pairs])


def getter(slots: Sequence[int]) -> Callable[[Held], Sequence[Any]]:
    """Like `operator.itemgetter`, but it gives a sequence however few the slots are."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
