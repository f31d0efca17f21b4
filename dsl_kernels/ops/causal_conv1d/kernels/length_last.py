"""The tokens are adjacent. A team of lanes takes one channel of a span, a vector to each in turn.

A lane loads the margins of its vector too, which its neighbours have brought into L1. Vectors start
where the result's row is aligned, so only those at a row's ends are moved element by element.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.causal_conv1d.kernels.filters import Filter
from dsl_kernels.ops.causal_conv1d.kernels.loading import Places, load_together
from dsl_kernels.ops.causal_conv1d.kernels.passes import Passes, offset_of, thread_number
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import await_previous_kernel, can_start_early
from dsl_kernels.ops.device.memory import global_pointer, prefetch
from dsl_kernels.ops.device.rows.statistics import Lanes
from dsl_kernels.ops.device.rows.team import Share
from dsl_kernels.ops.device.rows.vectors import Row, Values, to_values, width_of, write
from dsl_kernels.policy.causal_conv1d.arguments import (
    MOST_WIDTH,
    BackwardCall,
    Call,
    Operand,
    Parameters,
    Plan,
)

MARGIN = MOST_WIDTH
"""The tokens loaded on either side of a vector. It covers the history, and keeps alignment."""


class Span(NamedTuple):
    """A team's work."""

    batch: Int32
    channel: Int32
    index: Int32
    lane: Int32
    exists: Boolean


@dataclass(frozen=True)
class LengthLast(Passes):
    @property
    def vector(self) -> int:
        return width_of(self.dtype)

    @cute.kernel
    def forward(self, call: Call) -> None:
        span = self.own_span(call.plan)
        out, share = self.result_row(call, span)
        x = self.row(call.x, span, out)
        await_previous_kernel(can_start_early(self.arch))
        own = self.filter(call.parameters, span.channel)
        for i in cutlass.range(share.count, unroll=1):
            column = share.column(i)
            _prefetch(x, column + share.step)
            (values,) = self.stretches([x], column, after=False)
            ids = self.ids(call, span, out, column, after=False)
            out.store(column, [value for value, _ in self.activated(own, values, ids, self.vector)])

    @cute.kernel
    def backward(self, call: Call, back: BackwardCall) -> None:
        span = self.own_span(call.plan)
        out, share = self.result_row(call, span)
        x, grad = self.row(call.x, span, out), self.row(back.grad, span, out)
        await_previous_kernel(can_start_early(self.arch))
        own, sums = self.filter(call.parameters, span.channel), self.no_sums()
        for i in cutlass.range(share.count, unroll=1):
            column = share.column(i)
            _prefetch(x, column + share.step)
            _prefetch(grad, column + share.step)
            values, dy = self.stretches([x, grad], column, after=True)
            ids = self.ids(call, span, out, column, after=True)
            dx, sums = self.gradients(own, values, dy, ids, sums)
            out.store(column, dx)
        self.write_parts(back.parts, call.plan, span, sums)

    def activated(
        self, own: Filter, x: Values, ids: list[Uint32], count: int
    ) -> list[tuple[Float32, Float32]]:
        """For `count` tokens, from the vector's first."""
        windows = (slice(t, t + self.width) for t in range(count))
        return [self.activate(own.applied(x[window], ids[window])) for window in windows]

    def gradients(
        self, own: Filter, x: Values, dy: Values, ids: list[Uint32], sums: Filter
    ) -> tuple[Values, Filter]:
        activated = self.activated(own, x, ids, self.vector + self.history)
        g = [dy[self.history + t] * slope for t, (_, slope) in enumerate(activated)]
        dx = []
        for t in range(self.vector):
            window = slice(t, t + self.width)
            dx.append(own.transposed(g[window], ids[self.history :][window]))
            sums = sums.plus(g[t], x[window], ids[window])
        return dx, sums

    def own_span(self, plan: Plan) -> Span:
        """A thread past the end has the last team's place, since the whole warp must reduce."""
        team = cutlass.min(thread_number(), plan.threads - 1) >> plan.lane_bits
        index, channel, batch = split_index(team, plan.spans, plan.channels)
        lane = thread_number() & ((Int32(1) << plan.lane_bits) - 1)
        return Span(batch, channel, index, lane, thread_number() < plan.threads)

    def result_row(self, call: Call, span: Span) -> tuple[Row, Share]:
        """The row that the team writes, and this lane's share of it."""
        plan, offset = call.plan, offset_of(call.out, span.batch, span.channel)
        row = Row.at(self.dtype, self.vector, call.out.address, offset, plan.length)
        row = replace(row, lead=Int32(offset) & (self.vector - 1))
        start = span.index * plan.span - row.lead
        first, stop = start + span.lane * self.vector, cutlass.min(start + plan.span, plan.length)
        bits = plan.lane_bits + (self.vector.bit_length() - 1)
        step = Int32(1) << bits
        return row, Share(first, step, choose(span.exists, (stop - first + step - 1) >> bits, 0))

    def row(self, operand: Operand, span: Span, like: Row) -> Row:
        return like.beside(
            self.dtype, operand.address, offset_of(operand, span.batch, span.channel)
        )

    def filter(self, parameters: Parameters, channel: Int32) -> Filter:
        weights = self.weights_of(parameters, channel).load(Int32(0))
        return Filter(weights[: self.width], self.bias_of(parameters, channel))

    def stretches(self, rows: list[Row], column: Int32, after: bool) -> list[Values]:
        """Each row's vector, with `history` tokens before it and, if `after`, a margin after it."""
        loaded = load_together([place for row in rows for place in _places(row, column, after)])
        values = [value for words in loaded for value in to_values(words, self.dtype)]
        size = len(values) // len(rows)
        return [self.trimmed(values[i * size :][:size]) for i in range(len(rows))]

    def ids(self, call: Call, span: Span, like: Row, column: Int32, after: bool) -> list[Uint32]:
        """The same stretch of `seq_idx`, which a row of float32 moves bit for bit."""
        if not self.packed:
            return [Uint32(0)] * (self.history + self.vector + MARGIN)
        row = like.beside(Float32, call.seq_idx, Int64(span.batch) * Int64(like.length))
        loaded = load_together(_places(row, column, after))
        return self.trimmed([word for words in loaded for word in words])

    def trimmed(self, stretch: list[Any]) -> list[Any]:
        return stretch[MARGIN - self.history :]

    @cute.jit
    def write_parts(self, parts: Parameters, plan: Plan, span: Span, sums: Filter) -> None:
        if (parts.weight | parts.bias) != 0:
            totals = Lanes(Int32(1) << plan.lane_bits).sums(*sums.weights, sums.bias)
            number, is_leader = span.batch * plan.spans + span.index, span.exists & (span.lane == 0)
            index = Int64(number) * Int64(plan.channels) + Int64(span.channel)
            if is_leader & (parts.weight != 0):
                for k in cutlass.range_constexpr(self.width):
                    write(parts.weight, index * self.width + k, totals[k])
            if is_leader & (parts.bias != 0):
                write(parts.bias, index, totals[-1])


def _places(row: Row, column: Int32, after: bool) -> Places:
    margin = replace(row, width=MARGIN)
    places = [(margin, column - MARGIN), (row, column), (margin, column + row.width)]
    return places if after else places[:2]


@cute.jit
def _prefetch(row: Row, column: Int32) -> None:
    if row.has(column):
        prefetch(global_pointer(row.dtype, row.address_of(column)))
