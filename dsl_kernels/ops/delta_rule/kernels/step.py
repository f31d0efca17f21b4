"""One token, in float32. The state is read once and written once.

With S the state after its decay, one sum over the keys gives both results:

    u = beta (v - S.T k)      o = S.T q + (q . k) u      S += k u.T

A block takes 32 value columns of a head. A thread has four of them, in a 16th of the rows. It moves
them in squares of 4 x 4, which are whole vectors in either layout of the state.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import chunks, gates, tiles
from dsl_kernels.ops.delta_rule.kernels.state import offset_of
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
from dsl_kernels.policy.delta_rule.arguments import STEP_COLUMNS, Rows, StepCall

Square = list[list[Float32]]

_WARPS, _VECTOR = 4, 4
_ACROSS = STEP_COLUMNS // _VECTOR
_DOWN = _WARPS * WARP // _ACROSS
_SUMS = 3 * _VECTOR
"""S.T k, S.T q, and then k . k, q . q, q . k and padding."""
_SHARED_PERCENT = 25
_LINEAR_FROM = 20.0
"""Where PyTorch's softplus becomes the identity."""
_BLOCKS = 4
"""Without a bound on blocks, the assembler saves registers by making loads wait for each other."""


@dataclass(frozen=True)
class Step:
    variant: Variant
    starts_early: bool

    @cute.jit
    def __call__(self, call: StepCall, stream: CUstream) -> None:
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
    def kernel(self, call: StepCall) -> None:
        parts = tile_count(call.problem.value_size, STEP_COLUMNS)
        part, head, batch = split_index(cute.arch.block_idx()[0], parts, call.problem.heads)
        across, down = split_index(cute.arch.thread_idx()[0], _ACROSS)
        follow_previous_kernel(self.starts_early)
        _Thread(self.variant, call, batch, head, down, part * STEP_COLUMNS + across * _VECTOR).run()


@dataclass(frozen=True)
class _Thread:
    variant: Variant
    call: StepCall
    batch: Int32
    head: Int32
    down: Int32
    column: Int32

    def run(self) -> None:
        problem, gating, dtype = self.call.problem, self.call.gating, self.variant.dtype
        vectors, count = self.call.vectors, self.variant.width // _DOWN
        tops = [self.down * count + i for i in range(0, count, _VECTOR)]
        state = [row for top in tops for row in self._load_square(top)]
        key_head = chunks.key_head(problem, self.head)
        q, k = (
            [x for top in tops for x in self._load(each, key_head, top, problem.key_size)]
            for each in (vectors.q, vectors.k)
        )
        v = self._load(vectors.v, self.head, self.column, problem.value_size)
        given = (gates.load(each, self._place, dtype) for each in (gating.g, gating.beta))
        g, beta = self._from_logits(*given)
        decay = gates.exp2(gates.as_power_of_2(g))

        columns = list(zip(*state, strict=True))
        pairs = [(x, each) for x in (k, q) for each in columns] + [(k, k), (q, q), (q, k)]
        own = [sum(x * y for x, y in zip(*pair, strict=True)) for pair in pairs]
        *sums, kk, qq, qk, _ = _sum_over_rows([*own, Float32(0.0)])
        rk, rq = gates.inverse_norm(gating, kk), gates.inverse_norm(gating, qq) * gating.scale
        read = gating.erasure * decay * rk
        u = [beta * rk * (x - read * known) for x, known in zip(v, sums, strict=False)]
        state = [
            [decay * x + key * y for x, y in zip(row, u, strict=True)]
            for key, row in zip(k, state, strict=True)
        ]
        for i, top in enumerate(tops):
            self._store_square(top, state[_VECTOR * i :][:_VECTOR])
        self._store_out([rq * (decay * x + qk * y) for x, y in zip(sums[_VECTOR:], u, strict=True)])

    @cute.jit
    def _from_logits(self, g: Float32, beta: Float32) -> tuple[Float32, Float32]:
        rates, dtype = self.call.rates, self.variant.dtype
        if rates.a_log.address != 0:
            x = g + gates.load(rates.dt_bias, Int64(self.head), dtype)
            softplus = choose(x > _LINEAR_FROM, x, cute.math.log1p(cute.math.exp(x)))
            g = -cute.math.exp(gates.load(rates.a_log, Int64(self.head), dtype)) * softplus
            beta = 1.0 / (1.0 + cute.math.exp(-beta))
        return g, beta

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

    def _vectors_of(self, state: Int64, top: Int32) -> list[cute.Pointer]:
        """Where the vectors of the square that starts at this row lie."""
        problem = self.call.problem
        size, corner = problem.key_size * problem.value_size, offset_of(problem, top, self.column)
        start = global_pointer(Float32, state + 4 * self._place * Int64(size)) + corner
        pitch = choose(problem.values_first != 0, problem.key_size, problem.value_size)
        return [start + i * pitch for i in range(_VECTOR)]

    def _turned(self, square: Square) -> Square:
        """From rows to vectors, or back."""
        is_transposed, sides = self.call.problem.values_first != 0, range(_VECTOR)
        return [[choose(is_transposed, square[j][i], square[i][j]) for j in sides] for i in sides]

    @cute.jit
    def _load_square(self, top: Int32) -> Square:
        first, square = self.call.states.first, [[Float32(0.0)] * _VECTOR] * _VECTOR
        if self._has(first, top):
            square = [load_vector(each, _VECTOR) for each in self._vectors_of(first, top)]
        return self._turned(square)

    @cute.jit
    def _store_square(self, top: Int32, square: Square) -> None:
        if self._has(self.call.states.last, top):
            places, vectors = self._vectors_of(self.call.states.last, top), self._turned(square)
            for i in cutlass.range_constexpr(_VECTOR):
                store_vector(places[i], vectors[i])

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
