"""What each token of a chunk is multiplied by: its decay, its beta, and the norms of q and k."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.delta_rule.kernels.tiles import (
    fragment_of,
)
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.delta_rule.arguments import CHUNK, FACTORS, Gating, Numbers, Problem

READ, QUERY, WRITE, DECAY = range(0, 4 * CHUNK, CHUNK)
"""Where each kind of factor starts among a chunk's."""
THROUGH, WEIGHT, QUERY_NORM, KEY_NORM, TABLE_SIZE = range(0, 5 * CHUNK, CHUNK)
"""Where y, w, rq without the scale, and rk start in a `Table`."""
_EPSILON = 1e-6
_STEEPEST = -110.0
"""A float32 is 0 after this decay. A steeper one would only take precision from the sums of g."""


class Gate(NamedTuple):
    """A token's gates. Thread i of a warpgroup has those of token i modulo 64."""

    through: Float32
    """log2 of the decay from the chunk's start through this token."""
    total: Float32
    """log2 of the whole chunk's decay."""
    beta: Float32

    @classmethod
    def load(cls, dtype: Any, problem: Problem, gating: Gating, chunk: Span, head: Int32) -> "Gate":
        """A token past the chunk's end changes nothing: it has no decay, and a beta of 0."""
        thread = cute.arch.thread_idx()[0]
        lane, own = thread & (WARP - 1), thread & (CHUNK - 1)

        def place(token: Int32) -> Int64:
            return chunk.place(problem, choose(token < chunk.length, token, 0), head)

        beta = choose(own < chunk.length, load(gating.beta, place(own), dtype), 0.0)
        g = as_array(global_pointer(Float32, gating.g.address))
        halves = [
            choose(token < chunk.length, as_power_of_2(Float32(g[place(token)])), 0.0)
            for token in (lane, lane + WARP)
        ]
        early, late = (running_sum(half, lane) for half in halves)
        late += warp.from_lane(early, WARP - 1)
        return cls(choose(own < WARP, early, late), warp.from_lane(late, WARP - 1), beta)


@dataclass(frozen=True)
class Table:
    """A chunk's gates and norms in shared memory."""

    start: cute.Pointer
    thread: Int32
    """Within its warpgroup."""

    @cute.jit
    def post(self, gate: Gate, norm: Float32) -> None:
        """The first 64 threads give the norms of the queries, and the others those of the keys."""
        own = as_array(self.start + (self.thread & (CHUNK - 1)))
        if self.thread < CHUNK:
            own[THROUGH], own[QUERY_NORM] = gate.through, norm
        else:
            own[WEIGHT], own[KEY_NORM] = norm * gate.beta, norm

    def by_row(self, kind: Int32 | int) -> list[Float32]:
        return by_row(self.start + kind, self.thread)

    def by_column(self, kind: int) -> cute.Tensor:
        return by_column(self.start + kind, self.thread)

    def decays(self) -> list[Float32]:
        """A fragment of D. What is above the diagonal may be infinite, and must be dropped."""
        rows, columns = self.by_row(THROUGH), self.by_column(THROUGH)
        return [exp2(rows[fragment.row_of(i)] - columns[i]) for i in range(CHUNK // 2)]


def as_power_of_2(g: Float32) -> Float32:
    return choose(g < _STEEPEST, Float32(_STEEPEST), g) * math.log2(math.e)


@cute.jit
def load(numbers: Numbers, place: Int64, dtype: Any) -> Float32:
    value = Float32(0.0)
    if numbers.is_float32 != 0:
        value = Float32(as_array(global_pointer(Float32, numbers.address))[place])
    else:
        value = Float32(as_array(global_pointer(dtype, numbers.address))[place])
    return value


def running_sum(value: Float32, lane: Int32) -> Float32:
    for distance in 1, 2, 4, 8, 16:
        value += choose(lane >= distance, Float32(warp.from_earlier(value, distance)), 0.0)
    return value


def exp2(exponent: Float32) -> Float32:
    return cute.math.exp2(exponent, fastmath=True)


def inverse_norm(gating: Gating, squares: Float32) -> Float32:
    return choose(gating.normalises != 0, cute.math.rsqrt(squares + _EPSILON, fastmath=True), 1.0)


def factors_of(address: Int64, record: Int32) -> cute.Pointer:
    return global_pointer(Float32, address + Int64(record) * (4 * FACTORS))


def by_column(values: cute.Pointer, thread: Int32) -> cute.Tensor:
    """A fragment in which each of the 64 columns holds its own value from shared memory."""
    start = values + fragment.first_column(thread)
    pairs = (load_vector(start + column, 2) for column in range(0, CHUNK, 8))
    return fragment_of([value for pair in pairs for value in 2 * pair], Float32)


def by_row(values: cute.Pointer, thread: Int32) -> list[Float32]:
    """The values in shared memory for a fragment's two rows."""
    return [Float32(as_array(values)[fragment.first_row(thread) + down]) for down in (0, 8)]


def below_diagonal(position: int, thread: Int32) -> Int32:
    """A fragment position's row minus its column."""
    corner = fragment.first_row(thread) - fragment.first_column(thread)
    return corner + (8 * fragment.row_of(position) - fragment.column_of(position))
