"""What every attention kernel knows about its call."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.policy.attention.arguments import Problem, RowStrides, Rung
from dsl_kernels.policy.spec import Spec

ITEM_SIZE = 2
LOG2_E = math.log2(math.e)

LARGE_EXPONENT = 1024.0
"""Past this, the rounding in `score * scale_log2 - offset` is no longer negligible."""


@dataclass(frozen=True)
class Variant:
    """What is fixed at compile time."""

    dtype: type[cutlass.BFloat16] | type[cutlass.Float16]
    rung: Rung
    mask_function: Any = None
    score_function: Any = None

    @classmethod
    def of(cls, spec: Spec, mask_function: Any, score_function: Any) -> "Variant":
        return cls(FLOATS[spec.dtype], Rung.of(spec), mask_function, score_function)

    @property
    def width(self) -> int:
        return self.rung.width

    @property
    def query_tile(self) -> int:
        return self.rung.query_tile

    @property
    def key_tile(self) -> int:
        return self.rung.key_tile

    @property
    def learns(self) -> bool:
        """Whether the backward computes gradients of tensors that the score function captures."""
        return bool(self.rung.is_backward and self.score_function and self.score_function.learned)

    @property
    def uses_pdl(self) -> bool:
        """Whether the main kernel uses PDL, and so may start before the previous kernel has ended.

        PDL is unsafe with a score function: the compiler may move the function's loads above the
        wait for the kernel that writes their data.
        """
        return self.score_function is None


class Query(NamedTuple):
    """The position of one query, which is one row of scores."""

    batch: Int32
    head: Int32
    row: Int32


def offset_of(strides: RowStrides, batch: Int32, head: Int32, row: Int32) -> Int64:
    return Int64(batch) * strides.batch + Int64(head) * strides.head + Int64(row) * strides.row


def keys_in_reach(problem: Problem, row: Int32) -> Int32:
    """How many keys a query may see before any mask applies."""
    return choose(problem.causal != 0, cutlass.min(row + 1, problem.kv_len), problem.kv_len)


def row_number(problem: Problem, query: Query) -> Int64:
    return Int64(query.batch * problem.heads + query.head) * Int64(problem.q_len) + Int64(query.row)


def exp2(exponent: Float32) -> Float32:
    return cute.math.exp2(exponent, fastmath=True)
