"""Visits a fragment in a rolled loop, for code that would compile too slowly if fully unrolled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, cute

from dsl_kernels.ops.device.tensor_cores import fragment


class Column(NamedTuple):
    """One of a thread's columns. Its fields are Python ints, or DSL values in a rolled loop."""

    offset: Any
    """The distance from the thread's first column."""
    positions: tuple[Any, Any]
    """Where the upper and the lower row's values are in a fragment."""

    @classmethod
    def at(cls, number: Any) -> "Column":
        upper = (number >> 1) * 4 + (number & 1)
        return cls(fragment.column_of(upper), (upper, upper + 2))

    def after(self, first: "Column") -> "Column":
        upper = first.positions[0] + self.positions[0]
        return Column(first.offset + self.offset, (upper, upper + 2))


def over_columns(
    fragments: Sequence[cute.Tensor], group: int | None, visit: Callable[..., None]
) -> None:
    """Calls `visit(columns, *fragments)` on `group` columns per iteration, or once on them all.

    Registers cannot be indexed at run time, so a loop works on copies in local memory.
    """
    columns = [Column.at(number) for number in range(cute.size(fragments[0]) // 2)]
    if group is None or group >= len(columns):
        visit(columns, *fragments)
        return
    copies = [fragment.copy_of(each) for each in fragments]

    def turn(number: Int32) -> None:
        first = Column.at(number)
        visit([column.after(first) for column in columns[:group]], *copies)

    _repeat(len(columns), group, turn)
    for copy, each in zip(copies, fragments, strict=True):
        each.store(copy.load())


def positions_of(columns: Sequence[Column]) -> list[Any]:
    return [position for column in columns for position in column.positions]


@cute.jit
def _repeat(
    stop: cutlass.Constexpr[int], step: cutlass.Constexpr[int], body: cutlass.Constexpr
) -> None:
    for number in cutlass.range(0, stop, step, unroll=1):
        body(number)
