"""Stores results. Rows and columns that are only padding are dropped here."""

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Query, offset_of, row_number
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.memory import global_pointer, store_vector
from dsl_kernels.policy.attention.arguments import Call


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
def write_statistics(
    scoring: Scoring, query: Query, maximum: Float32, total: Float32, responsible: Boolean
) -> None:
    """Stores a row's LSE, and the two terms of it that the backward keeps apart.

    Their sum would lose the second term in a row that `finfo.min` masks from end to end.
    """
    call = scoring.call
    if responsible & ((call.lse | call.statistics) != 0) & (query.row < call.problem.q_len):
        row = row_number(call.problem, query)
        terms = [scoring.scaled(maximum), cute.math.log(total, fastmath=True)]
        if call.lse != 0:
            store_vector(global_pointer(Float32, call.lse) + row, [terms[0] + terms[1]])
        if call.statistics != 0:
            store_vector(global_pointer(Float32, call.statistics) + 2 * row, terms)
