"""Visits a fragment in a loop, where a copy of the code for each value would compile too slowly."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from dsl_kernels.ops.attention.kernels import fragment


class Column(NamedTuple):
    offset: Int32
    """From the thread's first column."""
    positions: tuple[Int32, Int32]
    """Where the upper and the lower row's values are in a fragment."""


def over_columns(
    fragments: Sequence[cute.Tensor],
    group: int,
    visit: Callable[[Sequence[cute.Tensor], list[Column]], None],
) -> None:
    """Calls `visit(copies, columns)` for `group` of the thread's columns in each turn.

    Registers cannot be indexed at run time, so `visit` reads and writes copies in local memory.
    """
    copies = [cute.make_fragment_like(each) for each in fragments]
    for copy, each in zip(copies, fragments, strict=True):
        copy.store(each.load())
    count = cute.size(fragments[0]) // 2
    group = min(group, count)
    _repeat(count, group, lambda first: visit(copies, [_column(first + i) for i in range(group)]))
    for copy, each in zip(copies, fragments, strict=True):
        each.store(copy.load())


def _column(number: Int32) -> Column:
    upper = (number >> 1) * 4 + (number & 1)
    return Column(fragment.column_of(upper), (upper, upper + 2))


@cute.jit
def _repeat(
    stop: cutlass.Constexpr[int], step: cutlass.Constexpr[int], body: cutlass.Constexpr
) -> None:
    for first in cutlass.range(0, stop, step, unroll=1):
        body(first)
