"""The greatest norms among all queries and among all keys, which bound every score."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.attention.kernels import rows
from dsl_kernels.ops.attention.kernels.call import Query, Variant
from dsl_kernels.ops.attention.kernels.masks.base import PREPARE_THREADS
from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.memory import global_pointer, load_vector
from dsl_kernels.policy.attention.arguments import RowStrides

_AFTER_COUNTERS = 8
_LEAST_SQUARE = 2.0**-100
"""A floor on squared norms. It covers underflow, and tells a measured norm from scratch's 0."""
_ROUNDING = 1.0625
_ROWS = PREPARE_THREADS // rows.LANES


@dataclass(frozen=True)
class Norms:
    """Scratch holds the two squared norms, as the bit patterns of floats."""

    variant: Variant
    call: Any

    def greatest_score_difference(self) -> Float32:
        """Returns a bound on the difference between any two scores.

        The bound is infinite if the norms were not measured, and infinite or NaN if a norm is.
        """
        query, key = (bits.bitcast(Float32) for bits in load_vector(self._squares, 2))
        norms = cute.math.sqrt(query, fastmath=True) * cute.math.sqrt(key, fastmath=True)
        return choose(query == 0, Float32(math.inf), 2 * _ROUNDING * self.call.scale * norms)

    def measure(self, block: Int32, blocks: Int32, thread: Int32) -> None:
        call, problem = self.call, self.call.problem
        key_heads = split_index(problem.heads, problem.group)[1]
        queries = call.query, problem.query, problem.heads, problem.q_len
        keys = call.key, problem.key, key_heads, problem.kv_len
        for i, tensor in enumerate((queries, keys)):
            self._raise(self._squares + i, *tensor, block, blocks, thread)

    @cute.jit
    def _raise(
        self,
        greatest: cute.Pointer,
        tensor: Int64,
        strides: RowStrides,
        heads: Int32,
        length: Int32,
        block: Int32,
        blocks: Int32,
        thread: Int32,
    ) -> None:
        problem, tiles = self.call.problem, tile_count(length, _ROWS)
        lane, own = split_index(thread, rows.LANES)
        square = Float32(_LEAST_SQUARE)
        for number in cutlass.range(block, problem.batch * heads * tiles, blocks, unroll=2):
            tile, head, batch = split_index(number, tiles, heads)
            at = Query(batch, head, cutlass.min(tile * _ROWS + own, length - 1))
            values = rows.read(self.variant, tensor, strides, at, problem.head_dim, lane)
            square = cute.arch.fmax(square, rows.dot(values, values), nan=True)
        # Non-negative floats are ordered like their bit patterns, with NaN last.
        bits = Int32(cute.arch.warp_redux_sync(square.bitcast(Int32), "max"))
        if cute.arch.lane_idx() == 0:
            cute.arch.atomic_max(greatest, bits, sem="relaxed", scope="gpu")

    @property
    def _squares(self) -> cute.Pointer:
        return global_pointer(Int32, self.call.scratch + _AFTER_COUNTERS)
