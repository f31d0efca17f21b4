"""The two warpgroups that multiply and take softmax, each for half of a tile's queries.

They see one unbroken stream of steps. Each step's scores are computed together with the values of
the step before, even where that belongs to other queries, so short rows leave no gaps either.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Uint32, cute

from dsl_kernels.ops.attention.kernels import fragment, wgmma
from dsl_kernels.ops.attention.kernels.call import Query, keys_in_reach
from dsl_kernels.ops.attention.kernels.dropout import Dropout, drop
from dsl_kernels.ops.attention.kernels.forward.output import write_columns, write_statistics
from dsl_kernels.ops.attention.kernels.forward.pipeline import (
    CUT,
    END,
    FIRST,
    FLAG_BITS,
    Pipeline,
    Step,
)
from dsl_kernels.ops.attention.kernels.forward.softmax import Shift, Softmax, normaliser
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL
from dsl_kernels.ops.attention.kernels.scores import Scoring, first_bits, hide
from dsl_kernels.ops.device.bits import choose, opaque

_PART_KEYS = 32
_THREADS = 2 * wgmma.WARPGROUP
_MAY_EXPONENTIATE = 1
"""The named barrier at which the first warpgroup waits. The second has the next."""


class Rows(NamedTuple):
    """What a thread keeps of its two rows from step to step."""

    softmax: Softmax
    scores: cute.Tensor
    p: cute.Tensor
    acc_o: cute.Tensor
    normalisers: cute.Tensor


class MaskTile(NamedTuple):
    """What a thread needs of the mask for one step."""

    queries: list[Query]
    visible: list[list[Uint32]]
    addends: list[Uint32]


@dataclass(frozen=True)
class Consumer:
    scoring: Scoring
    pipeline: Pipeline
    group: Int32
    thread: Int32
    """Counted over both warpgroups."""

    @property
    def looks_ahead(self) -> bool:
        """Narrow heads leave registers for a second tile of scores, unless the mask takes them."""
        rung = self.scoring.variant.rung
        return rung.width == 64 and rung.mask in ("none", "bool") and not rung.dropout

    @cute.jit
    def run(self) -> None:
        variant = self.scoring.variant
        scores, acc_o = fragment.empty(variant.key_tile), fragment.empty(variant.width)
        p = cute.make_fragment_like(scores, variant.dtype)
        for registers in cutlass.range_constexpr(3):
            (scores, acc_o, p)[registers].fill(0.0)
        softmax = Softmax.start(self.scoring.scale_log2)
        rows = Rows(softmax, scores, p, acc_o, cute.make_rmem_tensor(2, Float32))
        # The first step completes queries that do not exist, and so are not written.
        nothing = Step(Int32(0), Int32(0), Int32(0), self.scoring.call.problem.q_len)
        if self.group == 1:
            self.pass_exponentials()
        (self.run_steps_ahead if self.looks_ahead else self.run_steps)(rows, nothing)

    @cute.jit
    def run_steps(self, rows: Rows, earlier: Step) -> None:
        pipeline, count, query_count = self.pipeline, Uint32(0), Uint32(0xFFFFFFFF)
        dropout = Dropout.of(self.scoring.variant, self.scoring.call)
        while not earlier.has(END):
            pipeline.keys.await_full(count)
            step = pipeline.read_step(count)
            query_count = self.await_queries_if(step.has(FIRST), query_count, count)
            self.start_scores(rows.scores, query_count, count)
            self.start_output(rows, count)

            if step.has(FIRST):
                self.conclude(rows, earlier)
            mask_tile = self.read_mask(step)
            wgmma.wait(pending=1)
            pipeline.keys.release(count)
            self.finish_scores(rows.scores, step, mask_tile)
            shift = rows.softmax.raise_maxima(rows.scores)
            wgmma.wait(pending=0)
            pipeline.values.release(count)

            self.finish_p(rows, shift, earlier, step)
            self.apply_dropout(dropout, rows.p, step)
            earlier, count = step, count + Uint32(1)

    @cute.jit
    def run_steps_ahead(self, rows: Rows, earlier: Step) -> None:
        """Both products run beside this warpgroup's own softmax: the next step's S, and P @ V."""
        pipeline, count, query_count = self.pipeline, Uint32(0), Uint32(0xFFFFFFFF)
        step, ahead = earlier, fragment.empty(self.scoring.variant.key_tile)
        while not step.has(END):
            pipeline.keys.await_full(count)
            later = pipeline.read_step(count)
            query_count = self.await_queries_if(later.has(FIRST), query_count, count)
            self.start_scores(ahead, query_count, count)

            if step.has(FIRST):
                self.conclude(rows, earlier)
                self.write(rows, earlier)
                rows.acc_o.fill(0.0)
            shift = rows.softmax.raise_maxima(rows.scores)
            mask_tile = self.read_mask(later)
            pipeline.values.await_full(count)
            self.take_exponentials()
            self.stream_output(rows, shift, count)
            self.pass_exponentials()

            wgmma.wait(pending=1)
            pipeline.keys.release(count)
            rows.scores.store(ahead.load())
            self.finish_scores(rows.scores, later, mask_tile)
            wgmma.wait(pending=0)
            pipeline.values.release(count)
            earlier, step, count = step, later, count + Uint32(1)
        self.conclude(rows, earlier)
        self.write(rows, earlier)

    def stream_output(self, rows: Rows, shift: Shift, count: Uint32) -> None:
        """O += P @ V, with each part of P sent as soon as it is known."""
        values = self.pipeline.values.tile(count)
        fragment.scale_rows(rows.acc_o, shift.corrections)
        for number in range(self.scoring.variant.key_tile // _PART_KEYS):
            scores, p = (fragment.part_of(x, _PART_KEYS, number) for x in (rows.scores, rows.p))
            rows.softmax.to_p(scores, shift, p)
            part = wgmma.transposed(wgmma.rows_of(values, _PART_KEYS, number))
            wgmma.start(rows.acc_o, p, part, accumulate=True)
        rows.softmax.add_to_totals(rows.scores, shift)

    @cute.jit
    def await_queries_if(self, is_new: Boolean, query_count: Uint32, count: Uint32) -> Uint32:
        if is_new:
            if count > 0:
                self.pipeline.queries.release(query_count)
            query_count += Uint32(1)
            self.pipeline.queries.await_full(query_count)
        return query_count

    @cute.jit
    def finish_p(self, rows: Rows, shift: Shift, earlier: Step, step: Step) -> None:
        if step.has(FIRST):
            self.write(rows, earlier)
            rows.acc_o.fill(0.0)
        self.take_exponentials()
        if not step.has(END):  # The branch also stops the assembler from moving the barriers.
            rows.softmax.exponentiate(rows.scores, shift, rows.p, rows.acc_o)
        self.pass_exponentials()

    def take_exponentials(self) -> None:
        """The warpgroups use the exponential unit one after the other, and stay out of step.

        One's exponentials then run beside the other's products and maxima.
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

    def start_output(self, rows: Rows, count: Uint32) -> None:
        """O += P @ V"""
        self.pipeline.values.await_full(count)
        values = wgmma.transposed(self.pipeline.values.tile(count))
        wgmma.start(rows.acc_o, rows.p, values, accumulate=True)

    def apply_dropout(self, dropout: Dropout | None, p: cute.Tensor, step: Step) -> None:
        if dropout is not None:
            key, columns = self.first_key(step), self.scoring.variant.key_tile
            drop(p, dropout.masks(self.queries_of(step)[0], key, columns, transposed=False))

    def hides(self, step: Step) -> Boolean:
        return step.has(CUT if self.scoring.mask.adds_to_scores else CUT | HIDES)

    def first_key(self, step: Step) -> Int32:
        tile = step.word >> FLAG_BITS
        return tile * self.scoring.variant.key_tile + fragment.first_column(self.thread)

    @cute.jit
    def read_mask(self, step: Step) -> MaskTile:
        """This runs while the step's scores are multiplied."""
        scoring, queries, key = self.scoring, self.queries_of(step), self.first_key(step)
        state, tile = step.word & PARTIAL, step.word >> FLAG_BITS
        visible = [[Uint32(0)] * (scoring.variant.key_tile // 32) for _ in queries]
        if self.hides(step):
            visible = [self.bits_in_reach(query, key, state) for query in queries]
            if state == PARTIAL:
                column = fragment.first_column(self.thread)
                masked = [scoring.mask.tile_bits(query, tile, column) for query in queries]
                visible = [_both(*pair) for pair in zip(visible, masked, strict=True)]
        scoring.anticipate(queries)
        return MaskTile(queries, visible, self.addends(queries, key, state))

    @cute.jit
    def finish_scores(self, scores: cute.Tensor, step: Step, mask_tile: MaskTile) -> None:
        self.scoring.modify(scores, mask_tile.queries, self.first_key(step))
        self.scoring.mask.add_to(scores, mask_tile.addends)
        if self.hides(step):
            hide(scores, mask_tile.visible)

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

    def conclude(self, rows: Rows, step: Step) -> None:
        """Ends the softmax of that step's queries, and starts anew."""
        softmax, normalisers = rows.softmax, rows.normalisers
        for row, query in enumerate(self.queries_of(step)):
            total = softmax.row_total(row)
            normalisers[row] = normaliser(total)
            if self.scoring.variant.rung.dropout:
                normalisers[row] *= self.scoring.call.dropout.gain
            write_statistics(
                self.scoring, query, softmax.maximum[row], total, (self.thread & 3) == 0
            )
        softmax.reset()

    def write(self, rows: Rows, step: Step) -> None:
        fragment.scale_rows(rows.acc_o, [rows.normalisers[0], rows.normalisers[1]])
        by_row = fragment.in_runs(rows.acc_o, self.scoring.variant.dtype, self.thread)
        for query, runs in zip(self.queries_of(step), by_row, strict=True):
            write_columns(self.scoring.call, query, 8 * (self.thread & 3), runs, step=32)

    def queries_of(self, step: Step) -> list[Query]:
        upper = opaque(step.first_row + fragment.first_row(self.thread))
        return [Query(step.batch, step.head, row) for row in (upper, upper + 8)]


def _both(first: list[Uint32], second: list[Uint32]) -> list[Uint32]:
    return [a & b for a, b in zip(first, second, strict=True)]
