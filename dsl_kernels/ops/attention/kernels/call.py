"""What every attention kernel knows about its call."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.policy.attention_launch import Plan, Problem, Strides

ITEM_SIZE = 2


@dataclass(frozen=True)
class Variant:
    """What is fixed at compile time."""

    dtype: type[cutlass.BFloat16] | type[cutlass.Float16]
    width: int
    """Head sizes are padded with zeros to this."""
    mask: str
    """"none", "bool", "blocks", or the dtype of an additive mask."""
    key_tile: int
    mask_function: Any = None
    score_function: Any = None

    @property
    def starts_early(self) -> bool:
        """The compiler may move a score function's loads ahead of the wait for their writer."""
        return self.score_function is None


class Call(NamedTuple):
    """What is known only at run time. The first six are addresses."""

    query: Int64
    key: Int64
    value: Int64
    out: Int64
    log_sums: Int64
    """0 where they are not wanted."""
    scratch: Int64
    scale: Float32
    problem: Problem
    plan: Plan
    mask: Any
    """The arguments of the variant's kind of mask."""
    captured: Any
    """The arguments of its score function."""


class Query(NamedTuple):
    """One row of scores."""

    batch: Int32
    head: Int32
    row: Int32


def offset_of(strides: Strides, batch: Int32, head: Int32, row: Int32) -> Int64:
    return Int64(batch) * strides.batch + Int64(head) * strides.head + Int64(row) * strides.row


def keys_in_reach(problem: Problem, row: Int32) -> Int32:
    """How many keys a query may see before any mask applies."""
    return choose(problem.causal != 0, cutlass.min(row + 1, problem.kv_len), problem.kv_len)


def row_number(problem: Problem, query: Query) -> Int64:
    return Int64(query.batch * problem.heads + query.head) * Int64(problem.q_len) + Int64(query.row)
