"""The three warpgroups' shares of a chunk's gradients.

A token meets the state three times: its query reads it, its key reads it, and its key writes to it.
The two readers differ only in X, Y, a row's factor r, and the part of D that they see:

    queries   X = dO   Y = Q   r = rq   D
    keys      X = dV   Y = K   r = rk   -D, without its diagonal

    E = D (X @ Z.T)      dY = r (+-exp(y) X @ S.T + (E w) @ K)

The writer adds to the keys' gradient, with a sum over both readers:

    dK += w (exp(y[-1] - y) Z @ dS.T + sum of (r E).T @ Y)

The gradients of the norms, g and beta all follow from each row's dot product with its gradient.
Those of g cancel heavily, so they are summed in float32 from the entries of r E (Y @ K.T).
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.delta_rule.kernels import gates, tiles
from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.delta_rule.kernels.gates import Table, exp2
from dsl_kernels.ops.delta_rule.kernels.pair import KEYS, QUERIES, Pair
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.delta_rule.arguments import CHUNK, BackwardCall

_WARPS = WARPGROUP // WARP
_READ, _WRITTEN, _COLUMNS = 0, 2 * CHUNK, 3 * CHUNK
_OVERLAP = _COLUMNS + 2 * _WARPS * CHUNK
SUMS = _OVERLAP + _WARPS
"""The floats that the shares post: each reader's dot products, the writer's with dS, each reading
warp's column sums, and each writing warp's part of the dot product of S and dS."""
_POSTED, _HANDED_OVER = 1, 2
"""Named barriers. All three shares meet at the first, and the keys' two at the second."""


@dataclass(frozen=True)
class Shares:
    call: BackwardCall
    chunk: Span
    head: Int32
    pair: Pair
    table: Table
    scores: cute.Tensor
    """Each reader's r E."""
    sums: cute.Pointer
    handover: cute.Pointer
    """Room for a float32 fragment, which is free once the shares have posted."""

    @property
    def thread(self) -> Int32:
        return self.table.thread

    def read(self, which: Int32, grad: cute.Tensor, e: cute.Tensor) -> None:
        """A reader's share, given X @ S.T and X @ Z.T."""
        gating, pair, is_key = self.call.replay.gating, self.pair, which == KEYS
        sign = choose(is_key, -gating.erasure, 1.0)
        norms = self.table.by_row(choose(is_key, Int32(gates.KEY_NORM), gates.QUERY_NORM))
        r = [each * choose(is_key, Float32(1.0), gating.scale) for each in norms]
        fragment.scale_rows(grad, [sign * exp2(y) for y in self.table.by_row(gates.THROUGH)])
        dots = [x * y for x, y in zip(self._dots(which, grad), r, strict=True)]
        for i, decay in enumerate(self.table.decays()):
            e[i] = choose(gates.below_diagonal(i, self.thread) >= which, sign * decay * e[i], 0.0)
        dots = [x + y for x, y in zip(dots, self._post_scores(which, e, r), strict=True)]
        self._post_rows(_READ + which * CHUNK, dots)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=_POSTED, number_of_threads=3 * WARPGROUP)

        e.store(e.load() * self.table.by_column(gates.WEIGHT).load())
        weighted = fragment.narrowed(e, pair.variant.dtype)
        wgmma.start(grad, weighted, wgmma.transposed(pair.tile(KEYS)), accumulate=True)
        wgmma.wait(pending=0)
        fragment.scale_rows(grad, r)
        dots = self._take_over(which, grad, dots)
        along = [
            choose(gating.normalises != 0, norm * norm * dot, 0.0)
            for norm, dot in zip(norms, dots, strict=True)
        ]
        for i, y in enumerate(pair.fragment(which, self.thread)):
            grad[i] -= along[fragment.row_of(i)] * y
        self._store(choose(is_key, self.call.grad_k, self.call.grad_q), grad)

    def write(self, grad: cute.Tensor, overlap: Float32) -> None:
        """The writer's share, given Z @ dS.T and this thread's part of S . dS."""
        total = as_array(self.table.start)[gates.THROUGH + CHUNK - 1]
        fragment.scale_rows(grad, [exp2(total - y) for y in self.table.by_row(gates.THROUGH)])
        self._post_rows(_WRITTEN, self._dots(KEYS, grad))
        self._post_overlap(_sum_over(overlap, 1, 2, 4, 8, 16) * exp2(total))
        cute.arch.barrier(barrier_id=_POSTED, number_of_threads=3 * WARPGROUP)

        for which in QUERIES, KEYS:
            operands = self.scores[None, None, which], self.pair.tile(which)
            wgmma.start(grad, *map(wgmma.transposed, operands), accumulate=True)
        wgmma.wait(pending=0)
        fragment.scale_rows(grad, self.table.by_row(gates.WEIGHT))
        for i in range(0, cute.size(grad), 4):
            store_vector(self._handed(i), [grad[i + j] for j in range(4)])
        cute.arch.barrier_arrive(barrier_id=_HANDED_OVER, number_of_threads=2 * WARPGROUP)
        self._store_gates()

    def _dots(self, which: Int32 | int, grad: cute.Tensor) -> list[Float32]:
        """Of the thread's two rows of `grad` with those of Q or K."""
        sums = [Float32(0.0)] * 2
        for i, y in enumerate(self.pair.fragment(which, self.thread)):
            sums[fragment.row_of(i)] += grad[i] * y
        return [_sum_over(each, 1, 2) for each in sums]

    def _post_scores(self, which: Int32, e: cute.Tensor, r: list[Float32]) -> list[Float32]:
        """Posts r E and the column sums of r E (Y @ K.T). Returns its row sums, weighted by w."""
        products, scores = fragment.empty(CHUNK), fragment.copy_of(e)
        operands = self.pair.tile(which), self.pair.tile(KEYS)
        wgmma.start(products, *map(wgmma.plain, operands), accumulate=False)
        fragment.scale_rows(scores, r)
        narrow = fragment.narrowed(scores, self.pair.variant.dtype)
        tiles.store_fragment(self.scores[None, None, which], narrow, 0, self.thread)
        wgmma.wait(pending=0)
        products.store(products.load() * scores.load())
        uppers = [i for i in range(cute.size(e)) if fragment.row_of(i) == 0]
        self._post_columns(
            which, [_sum_over(products[i] + products[i + 2], 4, 8, 16) for i in uppers]
        )
        products.store(products.load() * self.table.by_column(gates.WEIGHT).load())
        return [_sum_over(sum(fragment.values_in(products, row)), 1, 2) for row in range(2)]

    @cute.jit
    def _post_columns(self, which: Int32, values: list[Float32]) -> None:
        start = self.sums + (_COLUMNS + (which * _WARPS + (self.thread >> 5)) * CHUNK)
        if (self.thread & (WARP - 1)) < 4:
            for i in cutlass.range_constexpr(0, len(values), 2):
                store_vector(
                    start + (fragment.first_column(self.thread) + 4 * i), values[i : i + 2]
                )

    @cute.jit
    def _post_rows(self, first: Int32, values: list[Float32]) -> None:
        own = as_array(self.sums + (first + fragment.first_row(self.thread)))
        if (self.thread & 3) == 0:
            own[0], own[8] = values

    @cute.jit
    def _post_overlap(self, value: Float32) -> None:
        sums = as_array(self.sums)
        if (self.thread & (WARP - 1)) == 0:
            sums[_OVERLAP + (self.thread >> 5)] = value

    def _handed(self, position: int) -> cute.Pointer:
        return self.handover + (position * WARPGROUP + 4 * self.thread)

    @cute.jit
    def _take_over(self, which: Int32, grad: cute.Tensor, dots: list[Float32]) -> list[Float32]:
        """The keys' reader adds the writer's gradient and dot products to its own."""
        if which == KEYS:
            cute.arch.barrier(barrier_id=_HANDED_OVER, number_of_threads=2 * WARPGROUP)
            dots = self._with_writer(grad, dots)
        return dots

    def _with_writer(self, grad: cute.Tensor, dots: list[Float32]) -> list[Float32]:
        for i in range(0, cute.size(grad), 4):
            for j, value in enumerate(load_vector(self._handed(i), 4)):
                grad[i + j] += value
        row, w = fragment.first_row(self.thread), self.table.by_row(gates.WEIGHT)
        return [dots[i] + w[i] * sum(self._written(row + 8 * i)) for i in range(2)]

    def _written(self, token: Int32) -> tuple[Float32, Float32]:
        """A key's dot product with what later chunks, and this one, add to its gradient over w."""
        own = as_array(self.sums + token)
        return own[_WRITTEN], sum(own[_COLUMNS + i * CHUNK] for i in range(2 * _WARPS))

    @cute.jit
    def _store(self, address: Int64, grad: cute.Tensor) -> None:
        problem, first = self.call.replay.problem, 8 * (self.thread & 3)
        runs = fragment.in_runs(grad, self.pair.variant.dtype, self.thread)
        for row in cutlass.range_constexpr(2):
            token = fragment.first_row(self.thread) + 8 * row
            offset = self.chunk.place(problem, token, self.head) * Int64(problem.key_size)
            start = global_pointer(Uint32, address + (offset + Int64(first)) * ITEM_SIZE)
            for i in cutlass.range_constexpr(len(runs[row])):
                if (token < self.chunk.length) & (first + 32 * i < problem.key_size):
                    store_vector(start + 16 * i, runs[row][i])

    @cute.jit
    def _store_gates(self) -> None:
        """A token's g is in every path from a write before it to a read at or after it."""
        if self.thread < WARP:
            grad_g, grad_beta = self._gate_gradients()
            for i in cutlass.range_constexpr(2):
                if 2 * self.thread + i < self.chunk.length:
                    self._store_gate(2 * self.thread + i, grad_g[i], grad_beta[i])

    def _gate_gradients(self) -> tuple[list[Float32], list[Float32]]:
        """One warp finds them, and each lane has two neighbouring tokens."""
        lane, table, sums = self.thread, as_array(self.table.start), as_array(self.sums)
        leaving, arriving, grad_beta = [], [], []
        for token in 2 * lane, 2 * lane + 1:
            (later, here), w = self._written(token), table[gates.WEIGHT + token]
            leaving.append(w * later)
            arriving.append(sums[_READ + token] + sums[_READ + CHUNK + token] - w * here)
            grad_beta.append(table[gates.KEY_NORM + token] * (later + here))
        through = sum(sums[_OVERLAP + i] for i in range(_WARPS))
        common = through + _sum_before(sum(leaving), lane) + _sum_after(sum(arriving), lane)
        return [common + sum(arriving), common + leaving[0] + arriving[1]], grad_beta

    def _store_gate(self, token: Int32, grad_g: Float32, grad_beta: Float32) -> None:
        place = self.chunk.place(self.call.replay.problem, token, self.head)
        as_array(global_pointer(Float32, self.call.grad_g))[place] = grad_g
        as_array(global_pointer(Float32, self.call.grad_beta))[place] = grad_beta


def _sum_over(value: Float32, *flips: int) -> Float32:
    for flip in flips:
        value += warp.from_partner(value, flip)
    return value


def _sum_before(value: Float32, lane: Int32) -> Float32:
    return choose(lane > 0, Float32(warp.from_earlier(gates.running_sum(value, lane), 1)), 0.0)


def _sum_after(value: Float32, lane: Int32) -> Float32:
    return warp.from_partner(_sum_before(warp.from_partner(value, WARP - 1), lane), WARP - 1)
