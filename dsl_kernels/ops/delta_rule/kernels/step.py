"""One token, in float32. The state is read once and written once.

With S the state after its decay, one sum over the keys gives both results:

    u = beta (v - S.T k)      o = S.T q + (q . k) u      S += k u.T

A block takes 32 value columns of a head. A thread has four of them, in a 16th of the rows.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import chunks, gates, tiles
from dsl_kernels.ops.delta_rule.kernels.tiles import Variant
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, split_index, tile_count
from dsl_kernels.ops.device.elements import to_float32
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import (
    global_pointer,
    load_vector,
    shared_pointer,
    store_vector,
)
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.delta_rule.arguments import STEP_COLUMNS, Call, Rows

_WARPS, _VECTOR = 4, 4
_ACROSS = STEP_COLUMNS // _VECTOR
_DOWN = _WARPS * WARP // _ACROSS
_SUMS = 3 * _VECTOR
"""S.T k, S.T q, and then k . k, q . q, q . k and padding."""
_SHARED_PERCENT = 25
_BLOCKS = 4
"""Without a bound on blocks, the assembler saves registers by making loads wait for each other."""


@dataclass(frozen=True)
class Step:
    variant: Variant
    starts_early: bool

    @cute.jit
    def __call__(self, call: Call, stream: CUstream) -> None:
        problem = call.problem
        self.kernel(call).launch(
            grid=problem.batch * problem.heads * tile_count(problem.value_size, STEP_COLUMNS),
            block=_WARPS * WARP,
            smem=4 * _WARPS * _ACROSS * _SUMS,
            min_blocks_per_mp=_BLOCKS,
            preferred_smem_carveout=_SHARED_PERCENT,
            stream=stream,
            use_pdl=self.starts_early,
        )

    @cute.kernel
    def kernel(self, call: Call) -> None:
        parts = tile_count(call.problem.value_size, STEP_COLUMNS)
        part, head, batch = split_index(cute.arch.block_idx()[0], parts, call.problem.heads)
        across, down = split_index(cute.arch.thread_idx()[0], _ACROSS)
        follow_previous_kernel(self.starts_early)
        _Thread(self.variant, call, batch, head, down, part * STEP_COLUMNS + across * _VECTOR).run()


@dataclass(frozen=True)
class _Thread:
    variant: Variant
    call: Call
    batch: Int32
    head: Int32
    down: Int32
    column: Int32

    def run(self) -> None:
        problem, gating, dtype = self.call.problem, self.call.gating, self.variant.dtype
        vectors, count = self.call.vectors, self.variant.width // _DOWN
        rows = [self.down * count + i for i in range(count)]
        state = [self._load_state(row) for row in rows]
        key_head = chunks.key_head(problem, self.head)
        q, k = (
            [
                x
                for row in rows[::_VECTOR]
                for x in self._load(each, key_head, row, problem.key_size)
            ]
            for each in (vectors.q, vectors.k)
        )
        v = self._load(vectors.v, self.head, self.column, problem.value_size)
        decay = gates.exp2(gates.load_log_decay(gating, self._place))
        beta = gates.load_beta(gating, self._place, dtype)

        columns = list(zip(*state, strict=True))
        pairs = [(x, each) for x in (k, q) for each in columns] + [(k, k), (q, q), (q, k)]
        own = [sum(x * y for x, y in zip(*pair, strict=True)) for pair in pairs]
        *sums, kk, qq, qk, _ = _sum_over_rows([*own, Float32(0.0)])
        rk, rq = gates.inverse_norm(gating, kk), gates.inverse_norm(gating, qq) * gating.scale
        u = [beta * rk * (x - decay * rk * known) for x, known in zip(v, sums, strict=False)]
        for row, key, values in zip(rows, k, state, strict=True):
            self._store_state(row, [decay * x + key * y for x, y in zip(values, u, strict=True)])
        self._store_out([rq * (decay * x + qk * y) for x, y in zip(sums[_VECTOR:], u, strict=True)])

    @property
    def _place(self) -> Int64:
        return Int64(self.batch * self.call.problem.heads + self.head)

    def _words(self, rows: Rows, head: Int32, column: Int32) -> cute.Pointer:
        offset = Int64(self.batch) * rows.batch_stride + Int64(head) * rows.head_stride
        return global_pointer(Uint32, rows.address + (offset + Int64(column)) * fragment.ITEM_SIZE)

    def _load(self, rows: Rows, head: Int32, first: Int32, size: Int32) -> list[Float32]:
        """Four items of a head's vector, or zeros past its end."""
        words = load_vector(self._words(rows, head, choose(first < size, first, 0)), _VECTOR // 2)
        return to_float32([choose(first < size, x, 0) for x in words], self.variant.dtype)

    def _has(self, state: Int64, row: Int32) -> cutlass.Boolean:
        problem = self.call.problem
        return (state != 0) & (row < problem.key_size) & (self.column < problem.value_size)

    def _row_in(self, state: Int64, row: Int32) -> cute.Pointer:
        keys, values = self.call.problem.key_size, self.call.problem.value_size
        start = global_pointer(Float32, state + 4 * self._place * Int64(keys * values))
        return start + (row * values + self.column)

    @cute.jit
    def _load_state(self, row: Int32) -> list[Float32]:
        values = [Float32(0.0)] * _VECTOR
        if self._has(self.call.states.first, row):
            values = load_vector(self._row_in(self.call.states.first, row), _VECTOR)
        return values

    @cute.jit
    def _store_state(self, row: Int32, values: list[Float32]) -> None:
        if self._has(self.call.states.last, row):
            store_vector(self._row_in(self.call.states.last, row), values)

    @cute.jit
    def _store_out(self, values: list[Float32]) -> None:
        if (self.down == 0) & (self.column < self.call.problem.value_size):
            words = fragment.rounded(tiles.fragment_of(values, Float32), self.variant.dtype)
            store_vector(self._words(self.call.out, self.head, self.column), words)


def _sum_over_rows(values: list[Float32]) -> list[Float32]:
    """Sums each value over the threads that have the same columns."""
    for flip in _ACROSS, 2 * _ACROSS:
        values = [x + warp.from_partner(x, flip) for x in values]
    posts = shared_pointer(Float32) + (cute.arch.lane_idx() & (_ACROSS - 1)) * _SUMS
    _post(posts + (cute.arch.thread_idx()[0] >> 5) * (_ACROSS * _SUMS), values)
    cute.arch.sync_threads()
    totals: list[Float32] = []
    for first in range(0, _SUMS, _VECTOR):
        parts = (load_vector(posts + (i * _ACROSS * _SUMS + first), _VECTOR) for i in range(_WARPS))
        totals += map(sum, zip(*parts, strict=True))
    return totals


@cute.jit
def _post(into: cute.Pointer, values: list[Float32]) -> None:
    if cute.arch.lane_idx() < _ACROSS:
        for first in cutlass.range_constexpr(0, _SUMS, _VECTOR):
            store_vector(into + first, values[first : first + _VECTOR])
