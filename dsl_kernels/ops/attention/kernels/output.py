"""Stores results. Rows and columns that are only padding are dropped here."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Call, Query, offset_of, row_number
from dsl_kernels.ops.device.memory import as_array, global_pointer, store_vector


@cute.jit
def write_columns(
    call: Call, query: Query, column: Int32, runs: list[list[Uint32]], step: cutlass.Constexpr[int]
) -> None:
    """Each run is eight columns, and starts `step` columns after the one before."""
    start = call.out + (offset_of(call.problem.out, *query) + Int64(column)) * ITEM_SIZE
    for i in cutlass.range_constexpr(len(runs)):
        if (query.row < call.problem.q_len) & (column + i * step < call.problem.value_dim):
            store_vector(global_pointer(Uint32, start + i * step * ITEM_SIZE), runs[i])


@cute.jit
def write_log_sum(call: Call, query: Query, value: Float32, responsible: Boolean) -> None:
    if responsible & (call.log_sums != 0) & (query.row < call.problem.q_len):
        slot = as_array(global_pointer(Float32, call.log_sums) + row_number(call.problem, query))
        slot[0] = value
