"""The two warpgroups that multiply and take softmax, each for half of a tile's queries.

They see one unbroken stream of steps. Each step's scores are computed together with the values of
the step before, even where that belongs to other queries, so short rows leave no gaps either.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

from dsl_kernels.ops.attention.kernels import fragment
from dsl_kernels.ops.attention.kernels.call import Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL
from dsl_kernels.ops.attention.kernels.output import write_columns, write_log_sum
from dsl_kernels.ops.attention.kernels.pipeline import CUT, END, FIRST, FLAG_BITS, Pipeline, Step
from dsl_kernels.ops.attention.kernels.scores import Scoring, first_bits, hide
from dsl_kernels.ops.attention.kernels.softmax import Softmax, log_sum, normaliser
from dsl_kernels.ops.device.bits import choose, opaque

WARPGROUP = 128
GROUP_ROWS = 64


@dataclass(frozen=True)
class Consumer:
    scoring: Scoring
    pipeline: Pipeline
    group: Int32
    thread: Int32
    """Counted over both warpgroups."""

    @cute.jit
    def run(self) -> None:
        variant, pipeline = self.scoring.variant, self.pipeline
        scores, sums = fragment.empty(variant.key_tile), fragment.empty(variant.width)
        weights = cute.make_fragment_like(scores, variant.dtype)
        for registers in cutlass.range_constexpr(3):
            (scores, sums, weights)[registers].fill(0.0)
        softmax, normalisers = Softmax.start(self.scoring.unit), cute.make_rmem_tensor(2, Float32)
        # The first step completes queries that do not exist, and so are not written.
        earlier = Step(Int32(0), Int32(0), Int32(0), self.scoring.call.problem.q_len)
        turn, query_turn = Uint32(0), Uint32(0xFFFFFFFF)
        if self.group == 1:
            self.pass_exponentials()

        while not earlier.has(END):
            pipeline.keys.await_full(turn)
            step = pipeline.read_step(turn)
            if step.has(FIRST):
                query_turn = self.await_next_queries(query_turn, turn)
            self.start_scores(scores, query_turn, turn)
            pipeline.values.await_full(turn)
            self.start_sums(sums, weights, turn)

            if step.has(FIRST):
                self.conclude(softmax, earlier, normalisers)
            self.await_scores(scores, step, turn)
            shift = softmax.raise_maxima(scores)
            warpgroup.wait_group(0)
            pipeline.values.release(turn)

            if step.has(FIRST):
                self.write(sums, normalisers, earlier)
                sums.fill(0.0)
            self.take_exponentials()
            if not step.has(END):  # The branch also stops the assembler from moving the barriers.
                softmax.weigh(scores, shift, weights, sums)
            self.pass_exponentials()
            earlier, turn = step, turn + Uint32(1)

    @cute.jit
    def await_next_queries(self, query_turn: Uint32, turn: Uint32) -> Uint32:
        if turn > 0:
            self.pipeline.queries.release(query_turn)
        self.pipeline.queries.await_full(query_turn + Uint32(1))
        return query_turn + Uint32(1)

    def take_exponentials(self) -> None:
        """The warpgroups take turns at the one unit that exponentiates, and so stay out of step.

        One's exponentials then run beside the other's products and maxima.
        """
        cute.arch.barrier(barrier_id=1 + self.group, number_of_threads=2 * WARPGROUP)

    def pass_exponentials(self) -> None:
        cute.arch.barrier_arrive(barrier_id=2 - self.group, number_of_threads=2 * WARPGROUP)

    def start_scores(self, scores: cute.Tensor, query_turn: Uint32, turn: Uint32) -> None:
        queries, keys = self.pipeline.queries, self.pipeline.keys
        mma = self._mma(
            self.scoring.variant.key_tile, OperandMajorMode.K, warpgroup.OperandSource.SMEM
        )
        share = mma.get_slice(self.group * WARPGROUP)
        a = mma.make_fragment_A(share.partition_A(queries.tiles))
        b = mma.make_fragment_B(share.partition_B(keys.tiles))
        a, b = a[None, None, None, queries.slot(query_turn)], b[None, None, None, keys.slot(turn)]
        _start_product(mma, scores, a, b, accumulate=False)

    def start_sums(self, sums: cute.Tensor, weights: cute.Tensor, turn: Uint32) -> None:
        variant, values = self.scoring.variant, self.pipeline.values
        mma = self._mma(variant.width, OperandMajorMode.MN, warpgroup.OperandSource.RMEM)
        a = cute.make_tensor(
            weights.iterator, cute.make_layout(((2, 2, 2), 1, variant.key_tile // 16))
        )
        transposed = cute.make_tensor(
            values.tiles.iterator, cute.select(values.tiles.layout, (1, 0, 2))
        )
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(transposed))
        _start_product(mma, sums, a, b[None, None, None, values.slot(turn)], accumulate=True)

    @cute.jit
    def await_scores(self, scores: cute.Tensor, step: Step, turn: Uint32) -> None:
        """Finishes a step's scores. What they need of the mask is read while they are computed."""
        scoring, mask, queries = self.scoring, self.scoring.mask, self.queries_of(step)
        state, tile = step.word & PARTIAL, step.word >> FLAG_BITS
        start, column = tile * scoring.variant.key_tile, fragment.first_column(self.thread)
        hides = step.has(CUT if mask.adds_to_scores else CUT | HIDES)
        visible = [[Uint32(0)] * (scoring.variant.key_tile // 32) for _ in queries]
        if hides:
            visible = [self.bits_in_reach(query, start + column, state) for query in queries]
            if state == PARTIAL:
                masked = [mask.tile_bits(query, tile, column) for query in queries]
                visible = [_both(*pair) for pair in zip(visible, masked, strict=True)]
        scoring.anticipate(queries)
        addends = self.addends(queries, start + column, state)

        warpgroup.wait_group(1)
        self.pipeline.keys.release(turn)
        scoring.modify(scores, queries, start + column)
        mask.add_to(scores, addends)
        if hides:
            hide(scores, visible)

    @cute.jit
    def addends(self, queries: list[Query], key: Int32, state: Int32) -> list[Uint32]:
        mask, columns = self.scoring.mask, self.scoring.variant.key_tile
        words = [Uint32(0)] * mask.addend_words(columns)
        if state == PARTIAL:
            words = mask.addends(queries, key, columns)
        return words

    def bits_in_reach(self, query: Query, key: Int32, state: Int32) -> list[Uint32]:
        reach = choose(
            state == HIDES, Int32(0), keys_in_reach(self.scoring.call.problem, query.row)
        )
        return [first_bits(reach - key - i) for i in range(0, self.scoring.variant.key_tile, 32)]

    def conclude(self, softmax: Softmax, step: Step, normalisers: cute.Tensor) -> None:
        """Ends the softmax of that step's queries, and starts anew."""
        for row, query in enumerate(self.queries_of(step)):
            total = softmax.row_total(row)
            normalisers[row] = normaliser(total)
            value = log_sum(softmax.maximum[row], total, softmax.unit)
            write_log_sum(self.scoring.call, query, value, (self.thread & 3) == 0)
        softmax.reset()

    def write(self, sums: cute.Tensor, normalisers: cute.Tensor, step: Step) -> None:
        """A quad trades words until each lane has eight adjacent columns to store."""
        fragment.scale_rows(sums, [normalisers[0], normalisers[1]])
        words = fragment.rounded(sums, self.scoring.variant.dtype)
        for row, query in enumerate(self.queries_of(step)):
            own = words[row::2]
            runs = [
                fragment.transposed_in_quad(own[i : i + 4], self.thread)
                for i in range(0, len(own), 4)
            ]
            write_columns(self.scoring.call, query, 8 * (self.thread & 3), runs, step=32)

    def queries_of(self, step: Step) -> list[Query]:
        upper = opaque(step.first_row + (self.thread >> 5) * 16 + ((self.thread & 31) >> 2))
        return [Query(step.batch, step.head, row) for row in (upper, upper + 8)]

    def _mma(
        self, columns: int, major: OperandMajorMode, source: warpgroup.OperandSource
    ) -> cute.TiledMma:
        dtype = self.scoring.variant.dtype
        return make_trivial_tiled_mma(
            dtype,
            dtype,
            OperandMajorMode.K,
            major,
            Float32,
            (2, 1, 1),
            (GROUP_ROWS, columns),
            source,
        )


def _start_product(
    mma: cute.TiledMma, into: cute.Tensor, a: cute.Tensor, b: cute.Tensor, *, accumulate: bool
) -> None:
    result = cute.make_tensor(into.iterator, cute.make_layout(((2, 2, cute.size(into) // 4), 1, 1)))
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(cute.size(a, mode=[2])):
        atom.set(warpgroup.Field.ACCUMULATE, accumulate or k > 0)
        cute.gemm(atom, result, a[None, None, k], b[None, None, k], result)
    warpgroup.commit_group()


def _both(first: list[Uint32], second: list[Uint32]) -> list[Uint32]:
    return [a & b for a, b in zip(first, second, strict=True)]
