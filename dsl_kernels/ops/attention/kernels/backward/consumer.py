"""The two consumer warpgroups, which run a step's five matrix products and accumulate dK and dV."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels import rows
from dsl_kernels.ops.attention.kernels.backward import dq
from dsl_kernels.ops.attention.kernels.backward.capture_gradients import CaptureGradients
from dsl_kernels.ops.attention.kernels.backward.mask_gradient import MaskGradientWriter
from dsl_kernels.ops.attention.kernels.backward.pipeline import (
    END,
    FIRST,
    LAST,
    Counts,
    Item,
    Pipeline,
    QueryStep,
    Term,
)
from dsl_kernels.ops.attention.kernels.backward.scores import StepScores
from dsl_kernels.ops.attention.kernels.backward.tiling import CONSUMER_THREADS, Tiling
from dsl_kernels.ops.attention.kernels.call import Query
from dsl_kernels.ops.attention.kernels.dropout import Dropout, drop
from dsl_kernels.ops.attention.kernels.masks.base import PARTIAL, Place
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.tensor_cores import fragment, swizzled, wgmma
from dsl_kernels.ops.device.tensor_cores.ring import Ring
from dsl_kernels.ops.device.tensor_cores.wgmma import Left
from dsl_kernels.policy.attention.arguments import RowStrides

_DS_READY = 1
"""The first of four named barriers, one for each warpgroup and stage of dS."""


@dataclass(frozen=True)
class Consumer:
    scoring: Scoring
    pipeline: Pipeline
    dropout: Dropout | None
    group: Int32
    thread: Int32
    """The thread's index, counted over both warpgroups."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.scoring.variant)

    def wants(self, gradient: str) -> bool:
        return gradient in self.scoring.variant.rung.gradients

    @property
    def needs_ds(self) -> bool:
        rung = self.scoring.variant.rung
        return rung.gradients != "v" or bool(rung.mask_gradient) or self.scoring.variant.learns

    @property
    def starts_dp_with_s(self) -> bool:
        """Whether the dP product starts together with the S product.

        At head size 128, a float32 mask's values or a score function's slopes occupy the registers
        that dP needs, so dP must start later.
        """
        variant, function = self.scoring.variant, self.scoring.variant.score_function
        has_slopes = function is not None and (variant.learns or not function.has_unit_slope)
        is_crowded = variant.width == 128 and (variant.rung.mask == "float32" or has_slopes)
        return self.needs_ds and not is_crowded

    @cute.jit
    def run(self) -> None:
        pipeline, counts = self.pipeline, Counts(Uint32(0), Uint32(0))
        dk, dv = (fragment.empty(self.tiling.gradient_columns) for _ in range(2))
        item = self.await_item(counts)
        while item.key_tile != END:
            dk.fill(0.0)
            dv.fill(0.0)
            more, ahead = item.has_steps != 0, Uint32(0)
            if not more:
                pipeline.values.release(counts.items)
            while more:
                more, ahead = self.take_step(item, counts, ahead, dk, dv)
                counts = Counts(counts.items, counts.steps + Uint32(1))
            pipeline.keys.release(counts.items)
            self.write_gradients(item, dk, dv)
            counts = Counts(counts.items + Uint32(1), counts.steps)
            item = self.await_item(counts)
        if cutlass.const_expr(self.wants("q")):
            count = self.dq_count(counts.steps, 0)
            pipeline.dq.await_empty(count)
            dq.announce(
                pipeline, count, Term(Int32(END), Int32(0), Int32(0), Int32(0)), self.thread
            )

    def await_item(self, counts: Counts) -> Item:
        self.pipeline.values.await_full(counts.items)
        self.pipeline.keys.await_full(counts.items)
        return self.pipeline.items.read(counts.items)

    def take_step(
        self, item: Item, counts: Counts, ahead: Uint32, dk: cute.Tensor, dv: cute.Tensor
    ) -> tuple[Boolean, Uint32]:
        """Runs one step. Returns whether the item has another, and that step's preloaded mask."""
        pipeline = self.pipeline
        s, dp = (fragment.empty(self.tiling.score_columns) for _ in range(2))
        pipeline.queries.await_full(counts.steps)
        self.start_scores(s, pipeline.keys.tile(counts.items), pipeline.queries.tile(counts.steps))
        if self.starts_dp_with_s:
            self.start_dp(dp, counts)

        steps = pipeline.steps.read(counts.steps)
        own = self.scores_of(item, steps.now, counts)
        visible = own.visible_bits(self.read_ahead_if(steps.now.has(FIRST), item, steps.now, ahead))
        ahead = self.read_ahead_if(Boolean(True), item, steps.next, Uint32(0))
        p = self.finish_p_and_ds(own, visible, s, dp, counts)
        ds = fragment.narrowed(dp if self.needs_ds else s, self.scoring.variant.dtype)
        term = Term(item.key_tile, item.batch, own.step.head, own.step.query_tile)
        self.share(p, ds, counts.steps)
        if self.scoring.variant.rung.mask_gradient:
            MaskGradientWriter(self.scoring, own.place).write(dp)
        if self.tiling.is_wide:
            self.multiply_wide(term, counts, dk, dv)
        else:
            self.multiply_narrow(term, counts, p, ds, dk, dv)
        return ~own.step.has(LAST), ahead

    @cute.jit
    def read_ahead_if(self, wanted: Boolean, item: Item, step: QueryStep, ahead: Uint32) -> Uint32:
        if wanted & ((step.word & PARTIAL) == PARTIAL):
            ahead = self.scoring.mask.read_ahead(self.place_of(item, step))
        return ahead

    def finish_p_and_ds(
        self, own: StepScores, visible: Uint32, s: cute.Tensor, dp: cute.Tensor, counts: Counts
    ) -> cute.Tensor:
        """Turns `dp` into dS. Returns P after dropout, rounded to the inputs' dtype."""
        pipeline, variant, overlaps = self.pipeline, self.scoring.variant, self.starts_dp_with_s
        addends, kept = own.addends(), self.dropout_masks(own.place)
        wgmma.wait(pending=int(overlaps))
        products = fragment.copy_of(s) if variant.learns else None
        factor, slopes = own.modify(s, addends)
        if self.needs_ds and not overlaps and not slopes:
            self.start_dp(dp, counts)
        own.to_probabilities(s, factor, visible)
        p = fragment.narrowed(s, variant.dtype)
        drop(p, kept)
        for position, slope in enumerate(slopes):
            s[position] = choose(s[position] == 0, Float32(0), s[position] * slope)
        if self.needs_ds and not overlaps and slopes:
            self.start_dp(dp, counts)

        if not self.needs_ds:
            pipeline.grad_out.await_full(counts.steps)
        wgmma.wait(pending=0)
        self.release_values_if(own.step.has(LAST), counts)
        if not self.needs_ds:
            return p
        own.to_score_gradients(dp, s, kept)
        if products is not None:
            CaptureGradients(self.scoring, own.place).backpropagate(products, dp)
        return p

    def scores_of(self, item: Item, step: QueryStep, counts: Counts) -> StepScores:
        corner, row_terms = (
            self.tiling.corner(self.thread),
            self.pipeline.row_terms_of(counts.steps),
        )
        return StepScores(self.scoring, step, self.place_of(item, step), corner, row_terms)

    def place_of(self, item: Item, step: QueryStep) -> Place:
        variant, corner = self.scoring.variant, self.tiling.corner(self.thread)
        query = Query(item.batch, step.head, step.query_tile * variant.query_tile + corner.query)
        key = item.key_tile * variant.key_tile + corner.key
        return Place(query, key, step.query_tile, item.key_tile, self.thread)

    def dropout_masks(self, place: Place) -> list[Uint32]:
        if self.dropout is None:
            return []
        return self.dropout.masks(
            place.query, place.key, self.tiling.score_columns, transposed=True
        )

    @cute.jit
    def release_values_if(self, is_last: Boolean, counts: Counts) -> None:
        if is_last:
            self.pipeline.values.release(counts.items)

    def start_dp(self, dp: cute.Tensor, counts: Counts) -> None:
        values, grad_out = self.pipeline.values, self.pipeline.grad_out
        grad_out.await_full(counts.steps)
        self.start_scores(dp, values.tile(counts.items), grad_out.tile(counts.steps))

    def start_scores(self, into: cute.Tensor, keys: cute.Tensor, queries: cute.Tensor) -> None:
        """S.T = K @ Q.T, or dP.T = V @ dO.T"""
        if self.tiling.is_wide:
            queries = wgmma.rows_of(queries, self.tiling.score_columns, self.group)
        else:
            keys = wgmma.rows_of(keys, wgmma.ROWS, self.group)
        wgmma.start(into, wgmma.plain(keys), wgmma.plain(queries), accumulate=False)

    def share(self, p: cute.Tensor, ds: cute.Tensor, step_count: Uint32) -> None:
        """Stores dS, and P for wide heads, in shared memory, and signals the other warpgroup."""
        is_wide, stage = self.tiling.is_wide, Int32(step_count & 1)
        if not (is_wide or self.wants("q")):
            return
        for tiles, own in [(self.pipeline.ds, ds), *[(self.pipeline.p, p)] * is_wide]:
            corner = self.tiling.corner(self.thread & -32)
            swizzled.store(own, tiles[None, None, stage], *corner, self.thread & 31)
        cute.arch.fence_view_async_shared()
        if self.tiling.dq_shares == 2:
            self.signal(1 - self.group, step_count)

    def signal(self, group: Int32, step_count: Uint32) -> None:
        barrier = _DS_READY + 2 * group + Int32(step_count & 1)
        cute.arch.barrier_arrive(barrier_id=barrier, number_of_threads=CONSUMER_THREADS)

    def await_shared(self, step_count: Uint32) -> None:
        barrier = _DS_READY + 2 * self.group + Int32(step_count & 1)
        cute.arch.barrier(barrier_id=barrier, number_of_threads=CONSUMER_THREADS)

    @cute.jit
    def multiply_narrow(
        self,
        term: Term,
        counts: Counts,
        p: cute.Tensor,
        ds: cute.Tensor,
        dk: cute.Tensor,
        dv: cute.Tensor,
    ) -> None:
        if cutlass.const_expr(not self.wants("q")):
            self.start_dv_and_dk(counts, p, ds, dk, dv)
            self.release_queries(counts, pending=0)
        elif (
            cutlass.const_expr(self.tiling.dq_shares == 2) or Int32(counts.steps & 1) == self.group
        ):
            self.multiply_with_dq(term, counts, p, ds, dk, dv)
        else:
            self.signal(1 - self.group, counts.steps)
            self.start_dv_and_dk(counts, p, ds, dk, dv)
            self.release_queries(counts, pending=0)

    def multiply_with_dq(
        self,
        term: Term,
        counts: Counts,
        p: cute.Tensor,
        ds: cute.Tensor,
        dk: cute.Tensor,
        dv: cute.Tensor,
    ) -> None:
        """Starts dK last, so that it runs while dQ is handed to the adder."""
        self.start_dv(counts, p, dv)
        self.await_shared(counts.steps)
        chunk = self.start_dq(counts, 0)
        self.start_dk(counts, ds, dk)
        wgmma.wait(pending=int(self.wants("k")))
        self.pipeline.grad_out.release(counts.steps)
        dq.hand_over(self.pipeline, self.dq_count(counts.steps, 0), term, chunk, self.thread)
        wgmma.wait(pending=0)
        self.pipeline.queries.release(counts.steps)

    def multiply_wide(self, term: Term, counts: Counts, dk: cute.Tensor, dv: cute.Tensor) -> None:
        """Runs dV and dK between the two chunks of dQ, so the adder has time to drain the first."""
        stage, chunks = Int32(counts.steps & 1), self.tiling.dq_chunks * self.wants("q")
        p, ds = (
            wgmma.plain(each[None, None, stage]) for each in (self.pipeline.p, self.pipeline.ds)
        )
        self.await_shared(counts.steps)
        first = self.start_dq(counts, 0) if chunks else None
        self.start_dv_and_dk(counts, p, ds, dk, dv)
        if chunks:
            wgmma.wait(pending=self.wants("v") + self.wants("k"))
            dq.hand_over(self.pipeline, self.dq_count(counts.steps, 0), term, first, self.thread)
        second = self.start_dq(counts, 1) if chunks == 2 else None
        self.release_queries(counts, pending=int(chunks == 2))
        if chunks == 2:
            wgmma.wait(pending=0)
            dq.hand_over(self.pipeline, self.dq_count(counts.steps, 1), term, second, self.thread)

    def start_dv_and_dk(
        self, counts: Counts, p: Left, ds: Left, dk: cute.Tensor, dv: cute.Tensor
    ) -> None:
        self.start_dv(counts, p, dv)
        self.start_dk(counts, ds, dk)

    def start_dv(self, counts: Counts, p: Left, dv: cute.Tensor) -> None:
        """dV += P.T @ dO"""
        if self.wants("v"):
            wgmma.start(dv, p, self.own_columns(self.pipeline.grad_out, counts), accumulate=True)

    def start_dk(self, counts: Counts, ds: Left, dk: cute.Tensor) -> None:
        """dK += dS.T @ Q"""
        if self.wants("k"):
            wgmma.start(dk, ds, self.own_columns(self.pipeline.queries, counts), accumulate=True)

    def own_columns(self, ring: Ring, counts: Counts) -> wgmma.Operand:
        tile = ring.tile(counts.steps)
        if self.tiling.is_wide:
            tile = wgmma.columns_of(tile, self.tiling.gradient_columns, self.group)
        return wgmma.transposed(tile)

    def release_queries(self, counts: Counts, pending: int) -> None:
        """Waits for dV and dK, and releases the stages of dO and Q.

        `pending` products were started after dV and dK, and may keep running.
        """
        wgmma.wait(pending=pending + self.wants("k"))
        self.pipeline.grad_out.release(counts.steps)
        wgmma.wait(pending=pending)
        self.pipeline.queries.release(counts.steps)

    def start_dq(self, counts: Counts, number: int) -> cute.Tensor:
        """Starts one chunk of dQ = dS @ K, and returns its accumulator."""
        tiling, keys = self.tiling, self.pipeline.keys.tile(counts.items)
        if tiling.dq_shares == 2:
            keys = wgmma.columns_of(keys, tiling.dq_columns, self.group * tiling.dq_chunks + number)
        ds, chunk = (
            self.pipeline.ds[None, None, Int32(counts.steps & 1)],
            fragment.empty(tiling.dq_columns),
        )
        wgmma.start(chunk, wgmma.transposed(ds), wgmma.transposed(keys), accumulate=False)
        return chunk

    def dq_count(self, step_count: Uint32, number: int) -> Uint32:
        """Returns the dQ ring's use count for chunk `number` of this warpgroup's next share."""
        if self.tiling.dq_shares == 1:
            return step_count + ((step_count ^ Uint32(self.group)) & 1)
        return 2 * (step_count * self.tiling.dq_chunks + number) + Uint32(self.group)

    def write_gradients(self, item: Item, dk: cute.Tensor, dv: cute.Tensor) -> None:
        call, strides = self.scoring.call, self.scoring.call.gradient_strides
        if self.wants("v"):
            if self.dropout is not None:
                fragment.scale_rows(dv, [call.dropout.gain] * 2)
            self.write(item, dv, call.grad_value, strides.value, call.problem.value_dim)
        if self.wants("k"):
            fragment.scale_rows(dk, [call.scale] * 2)
            self.write(item, dk, call.grad_key, strides.key, call.problem.head_dim)

    def write(
        self, item: Item, gradient: cute.Tensor, tensor: Int64, strides: RowStrides, size: Int32
    ) -> None:
        variant, tiling = self.scoring.variant, self.tiling
        first = item.key_tile * variant.key_tile + tiling.corner(self.thread).key
        column = 8 * (self.thread & 3) + self.group * (tiling.gradient_columns * tiling.is_wide)
        shape = self.scoring.call.problem.kv_len, size
        for row, runs in enumerate(fragment.in_runs(gradient, variant.dtype, self.thread)):
            at = Query(item.batch, item.gradient_head, first + 8 * row)
            rows.write(tensor, strides, at, shape, column, runs)
