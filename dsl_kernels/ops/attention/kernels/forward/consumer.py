"""The two consumer warpgroups, which each run the products and softmax for half a query tile.

They see one unbroken stream of steps. Each step's Q @ K.T is issued together with the previous
step's P @ V, even if that step belongs to another query tile. So the pipeline has no bubbles
between query tiles, even when they have few keys.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.dropout import Dropout, drop
from dsl_kernels.ops.attention.kernels.forward.bias_tiles import BiasTiles, is_aligned
from dsl_kernels.ops.attention.kernels.forward.output import write_columns, write_statistics
from dsl_kernels.ops.attention.kernels.forward.pipeline import (
    CUT,
    END,
    FIRST,
    FLAG_BITS,
    KeyStep,
    Pipeline,
)
from dsl_kernels.ops.attention.kernels.forward.softmax import Softmax, normaliser
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL
from dsl_kernels.ops.attention.kernels.scores import Scoring, first_bits, hide
from dsl_kernels.ops.device.bits import choose, opaque
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma

_THREADS = 2 * wgmma.WARPGROUP
_MAY_EXPONENTIATE = 1
"""The named barrier at which the first warpgroup waits. The second waits at the next ID."""


@dataclass(frozen=True)
class Consumer:
    scoring: Scoring
    pipeline: Pipeline
    group: Int32
    thread: Int32
    """The thread's index, counted over both warpgroups."""

    @cute.jit
    def run(self) -> None:
        variant, pipeline = self.scoring.variant, self.pipeline
        scores, acc_o = fragment.empty(variant.key_tile), fragment.empty(variant.width)
        p = cute.make_fragment_like(scores, variant.dtype)
        for registers in cutlass.range_constexpr(3):
            (scores, acc_o, p)[registers].fill(0.0)
        softmax, normalisers = (
            Softmax.start(self.scoring.scale_log2),
            cute.make_rmem_tensor(2, Float32),
        )
        # The first step finishes a dummy query tile. Its rows are out of bounds, so nothing is
        # written.
        earlier = KeyStep(Int32(0), Int32(0), Int32(0), self.scoring.call.problem.q_len)
        count, query_count, partial_count = Uint32(0), Uint32(0xFFFFFFFF), Uint32(0)
        dropout = Dropout.of(variant, self.scoring.call)
        if self.group == 1:
            self.pass_exponentials()

        while not earlier.has(END):
            pipeline.keys.await_full(count)
            step = pipeline.read_step(count)
            if step.has(FIRST):
                query_count = self.await_next_queries(query_count, count)
            self.start_scores(scores, query_count, count)
            pipeline.values.await_full(count)
            self.start_output(acc_o, p, count)

            if step.has(FIRST):
                self.conclude(softmax, earlier, normalisers)
            factor = self.await_scores(scores, step, count, partial_count)
            partial_count += Uint32((step.word & PARTIAL) == PARTIAL)
            shift = softmax.raise_maxima(scores, factor)
            wgmma.wait(pending=0)
            pipeline.values.release(count)

            if step.has(FIRST):
                self.write(acc_o, normalisers, earlier)
                acc_o.fill(0.0)
            is_idle = step.has(END)
            if cutlass.const_expr(self.scoring.scales_first):
                # A bias or a score function often leaves whole tiles with no weight.
                is_idle |= shift.leaves_only_zeros()
            self.take_exponentials()
            if not is_idle:  # The branch also stops the assembler from moving the barriers.
                softmax.exponentiate(scores, shift, p, acc_o)
            elif cutlass.const_expr(self.scoring.scales_first):
                # With a plain 0, the compiler would hoist this write above the branch, into every
                # step.
                cute.recast_tensor(p, Int32).fill(opaque(Int32(0)))
            self.pass_exponentials()
            self.apply_dropout(dropout, p, step)
            earlier, count = step, count + Uint32(1)

    @cute.jit
    def await_next_queries(self, query_count: Uint32, count: Uint32) -> Uint32:
        if count > 0:
            self.pipeline.queries.release(query_count)
        self.pipeline.queries.await_full(query_count + Uint32(1))
        return query_count + Uint32(1)

    def take_exponentials(self) -> None:
        """Waits for this warpgroup's turn at the exponential unit.

        Taking turns keeps the warpgroups out of phase, so that one's exponentials overlap the
        other's matrix products and maxima.
        """
        cute.arch.barrier(barrier_id=_MAY_EXPONENTIATE + self.group, number_of_threads=_THREADS)

    def pass_exponentials(self) -> None:
        other = _MAY_EXPONENTIATE + 1 - self.group
        cute.arch.barrier_arrive(barrier_id=other, number_of_threads=_THREADS)

    def start_scores(self, scores: cute.Tensor, query_count: Uint32, count: Uint32) -> None:
        """S = Q @ K.T"""
        queries = wgmma.rows_of(self.pipeline.queries.tile(query_count), wgmma.ROWS, self.group)
        keys = self.pipeline.keys.tile(count)
        wgmma.start(scores, wgmma.plain(queries), wgmma.plain(keys), accumulate=False)

    def start_output(self, acc_o: cute.Tensor, p: cute.Tensor, count: Uint32) -> None:
        """O += P @ V"""
        wgmma.start(acc_o, p, wgmma.transposed(self.pipeline.values.tile(count)), accumulate=True)

    def apply_dropout(self, dropout: Dropout | None, p: cute.Tensor, step: KeyStep) -> None:
        if dropout is not None:
            columns = self.scoring.variant.key_tile
            key = (step.word >> FLAG_BITS) * columns + fragment.first_column(self.thread)
            drop(p, dropout.masks(self.queries_of(step)[0], key, columns, transposed=False))

    @cute.jit
    def await_scores(
        self, scores: cute.Tensor, step: KeyStep, count: Uint32, partial_count: Uint32
    ) -> Float32 | None:
        """Waits for a step's scores and masks them. Returns any factor that is still to be applied.

        The mask's visibility bits are read while the product is still running.
        """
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

        wgmma.wait(pending=1)
        self.pipeline.keys.release(count)
        factor = None
        if cutlass.const_expr(mask.adds_to_scores):
            # An all-zero mask tile skips this work, so it costs no more than a boolean mask's full
            # tile.
            factor = choose(state == PARTIAL, Float32(1), scoring.call.scale)
            if state == PARTIAL:
                self.add_mask(scores, queries, start + column, partial_count)
        else:
            scoring.modify(scores, queries, start + column)
        if hides:
            hide(scores, visible)
        return factor

    @cute.jit
    def add_mask(
        self, scores: cute.Tensor, queries: list[Query], key: Int32, partial_count: Uint32
    ) -> None:
        """S = S * scale + mask"""
        call, ring = self.scoring.call, self.pipeline.biases
        if cutlass.const_expr(ring is None):
            self.read_and_add(scores, queries, key)
        elif is_aligned(call):
            tiles = BiasTiles(call, ring)
            addends = tiles.read(partial_count, self.group, opaque(self.thread))
            self.scoring.scale(scores)
            self.scoring.mask.add_to(scores, addends)
            tiles.release(partial_count, self.group)
        else:
            self.read_and_add(scores, queries, key)

    def read_and_add(self, scores: cute.Tensor, queries: list[Query], key: Int32) -> None:
        """Adds the mask straight from global memory.

        Wide heads leave registers for only 64 columns of the mask at a time.
        """
        variant, mask = self.scoring.variant, self.scoring.mask
        columns = variant.key_tile if variant.width == 64 else 64
        for first in range(0, variant.key_tile, columns):
            part = cute.make_tensor(scores.iterator + first // 2, columns // 2)
            addends = mask.addends(queries, key + first, columns)
            self.scoring.scale(part)
            mask.add_to(part, addends)

    def bits_in_reach(self, query: Query, key: Int32, state: Int32) -> list[Uint32]:
        reach = choose(
            state == HIDES, Int32(0), keys_in_reach(self.scoring.call.problem, query.row)
        )
        return [first_bits(reach - key - i) for i in range(0, self.scoring.variant.key_tile, 32)]

    def conclude(self, softmax: Softmax, step: KeyStep, normalisers: cute.Tensor) -> None:
        """Computes the normalisers and statistics of the step's queries, and resets the softmax."""
        for row, query in enumerate(self.queries_of(step)):
            total = softmax.row_total(row)
            normalisers[row] = normaliser(total)
            if self.scoring.variant.rung.dropout:
                normalisers[row] *= self.scoring.call.dropout.gain
            write_statistics(
                self.scoring, query, softmax.maximum[row], total, (self.thread & 3) == 0
            )
        softmax.reset()

    def write(self, acc_o: cute.Tensor, normalisers: cute.Tensor, step: KeyStep) -> None:
        fragment.scale_rows(acc_o, [normalisers[0], normalisers[1]])
        rows = fragment.in_runs(acc_o, self.scoring.variant.dtype, self.thread)
        for query, runs in zip(self.queries_of(step), rows, strict=True):
            write_columns(self.scoring.call, query, 8 * (self.thread & 3), runs)

    def queries_of(self, step: KeyStep) -> list[Query]:
        upper = opaque(step.first_row + fragment.first_row(self.thread))
        return [Query(step.batch, step.head, row) for row in (upper, upper + 8)]


def _both(first: list[Uint32], second: list[Uint32]) -> list[Uint32]:
    return [a & b for a, b in zip(first, second, strict=True)]
