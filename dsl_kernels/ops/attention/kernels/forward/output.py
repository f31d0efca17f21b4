"""Stores results. Rows and columns that are only padding are dropped here."""

from cutlass import Boolean, Float32, Int32, Uint32, cute

from dsl_kernels.ops.attention.kernels import rows
from dsl_kernels.ops.attention.kernels.call import Query, row_number
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.memory import global_pointer, store_vector
from dsl_kernels.policy.attention.arguments import Call


def write_columns(call: Call, query: Query, column: Int32, runs: list[list[Uint32]]) -> None:
    shape = call.problem.q_len, call.problem.value_dim
    rows.write(call.out, call.problem.out, query, shape, column, runs)


@cute.jit
def write_statistics(
    scoring: Scoring, query: Query, maximum: Float32, total: Float32, responsible: Boolean
) -> None:
    """Stores a row's LSE, and for the backward its two terms: the maximum and the log of the sum.

    The backward needs them separately, since adding them would lose the second term in a row that
    is entirely masked with `finfo.min`.
    """
    call = scoring.call
    if responsible & ((call.lse | call.statistics) != 0) & (query.row < call.problem.q_len):
        row = row_number(call.problem, query)
        terms = [scoring.scaled(maximum), cute.math.log(total, fastmath=True)]
        if call.lse != 0:
            store_vector(global_pointer(Float32, call.lse) + row, [terms[0] + terms[1]])
        if call.statistics != 0:
            store_vector(global_pointer(Float32, call.statistics) + 2 * row, terms)
