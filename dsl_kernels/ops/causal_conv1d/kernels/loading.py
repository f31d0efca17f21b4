"""Loads several vectors with one wait. `Row.load` has a branch, so each would wait for the last."""

import functools
import operator
from collections.abc import Sequence

from cutlass import Boolean, Int32, Uint32, cute

from dsl_kernels.ops.device.memory import global_pointer, load_vector
from dsl_kernels.ops.device.rows.vectors import Row
from dsl_kernels.ops.device.walk import Words

Places = Sequence[tuple[Row, Int32]]
"""Each is a row, and the column at which a vector starts."""


@cute.jit
def load_together(places: Places) -> list[Words]:
    """Columns outside a row read as 0."""
    loaded = [[Uint32(0)] * (row.width * row.item_size // 4) for row, _ in places]
    if _are_whole(places):
        loaded = [_load_whole(row, column) for row, column in places]
    else:
        loaded = [row.load_elements(column, 0.0) for row, column in places]
    return loaded


def _are_whole(places: Places) -> Boolean:
    return functools.reduce(operator.and_, (row.is_whole(column) for row, column in places))


def _load_whole(row: Row, column: Int32) -> Words:
    starts = (row.address_of(column) + i * row.access_bytes for i in range(row.accesses))
    count = row.access_bytes // 4
    return [word for at in starts for word in load_vector(global_pointer(Uint32, at), count)]
