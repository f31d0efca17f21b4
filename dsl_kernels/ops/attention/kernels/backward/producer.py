"""The warp that takes a block's work items, skips hidden tiles, and loads the rest with TMA."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.pipeline import (
    END,
    FIRST,
    LAST,
    Counts,
    Item,
    Pipeline,
    QueryStep,
    QuerySteps,
)
from dsl_kernels.ops.attention.kernels.backward.prepare import row_terms_at
from dsl_kernels.ops.attention.kernels.backward.schedule import ITEM_COUNTER, Schedule, Work
from dsl_kernels.ops.attention.kernels.masks.base import SHOWS
from dsl_kernels.ops.device import bulk, warp
from dsl_kernels.ops.device.bits import choose, lowest_bit
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.policy.attention.backward_arguments import ROW_TERM_FLOATS

_ROW_TERM_BYTES = 4 * ROW_TERM_FLOATS


@dataclass(frozen=True)
class Producer:
    schedule: Schedule
    pipeline: Pipeline
    queries: TensorMap
    keys: TensorMap
    values: TensorMap
    grad_out: TensorMap

    @cute.jit
    def run(self) -> None:
        counts, ticket = Counts(Uint32(0), Uint32(0)), self.schedule.take_ticket(ITEM_COUNTER)
        while ticket < self.schedule.items:
            counts = self.send_item(self.schedule.locate(ticket), counts)
            ticket = self.schedule.take_ticket(ITEM_COUNTER)
        self.send_empty(Item(Int32(END), Int32(0), Int32(0), Int32(0)), counts)

    @cute.jit
    def send_item(self, work: Work, counts: Counts) -> Counts:
        """Sends an item's visible steps to the consumers. Each lane examines one query tile.

        A step is held back until the next one is known, since the two are sent together.
        """
        item, held = work.item, QueryStep(Int32(0), Int32(0))
        candidates = work.heads * work.tiles
        for start in cutlass.range(0, candidates, warp.WARP, unroll=1):
            number = start + cute.arch.lane_idx()
            own = self.schedule.candidate(work, cutlass.min(number, candidates - 1))
            live = Uint32(cute.arch.vote_ballot_sync((number < candidates) & own.has(SHOWS)))
            while live != 0:
                word, head = (warp.from_lane(each, lowest_bit(live)) for each in own)
                live &= live - Uint32(1)
                if held.has(SHOWS):
                    counts = self.send_step(work, QuerySteps(*held, word, head), counts)
                held = QueryStep(word | choose(held.has(SHOWS), Int32(0), FIRST), head)
        if held.has(SHOWS):
            last = QuerySteps(held.word | LAST, held.head, Int32(0), Int32(0))
            counts = self.send_step(work, last, counts)
        else:
            self.send_empty(item._replace(has_steps=Int32(0)), counts)
        return Counts(counts.items + Uint32(1), counts.steps)

    @cute.jit
    def send_step(self, work: Work, steps: QuerySteps, counts: Counts) -> Counts:
        """Loads one step, filling the stages in the order in which the consumers release them."""
        pipeline, item, step = self.pipeline, work.item, steps.now
        queries_at = step.query_tile, 0, step.head, item.batch
        keys_at = item.key_tile, 0, work.key_head, item.batch
        pipeline.queries.await_empty(counts.steps)
        with cute.arch.elect_one():
            pipeline.steps.write(counts.steps, steps)
        self.queries.load(pipeline.queries, counts.steps, queries_at, extra_bytes=_ROW_TERM_BYTES)
        self.load_row_terms(item, step, counts.steps)
        if step.has(FIRST):
            pipeline.values.await_empty(counts.items)
            self.values.load(pipeline.values, counts.items, keys_at)
        pipeline.grad_out.await_empty(counts.steps)
        self.grad_out.load(pipeline.grad_out, counts.steps, queries_at)
        if step.has(FIRST):
            self.announce(item, counts)
            self.keys.load(pipeline.keys, counts.items, keys_at)
        return Counts(counts.items, counts.steps + Uint32(1))

    def load_row_terms(self, item: Item, step: QueryStep, count: Uint32) -> None:
        number = self.schedule.tile_number(item.batch, step.head, step.query_tile)
        source, full = (
            row_terms_at(self.schedule.mask.call, number),
            self.pipeline.queries.full(count),
        )
        with cute.arch.elect_one():
            bulk.load(self.pipeline.row_terms_of(count), source, _ROW_TERM_BYTES, full)

    def send_empty(self, item: Item, counts: Counts) -> None:
        self.pipeline.values.await_empty(counts.items)
        self.announce(item, counts)
        with cute.arch.elect_one():
            for ring in (self.pipeline.values, self.pipeline.keys):
                ring.mark_full(counts.items)

    def announce(self, item: Item, counts: Counts) -> None:
        self.pipeline.keys.await_empty(counts.items)
        with cute.arch.elect_one():
            self.pipeline.items.write(counts.items, item)
