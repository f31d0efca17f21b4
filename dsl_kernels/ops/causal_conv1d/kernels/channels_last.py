"""The channels are adjacent. A thread takes a few of them, and slides a window along its span.

It starts `history` tokens early, to fill the window. The backward also ends that many late, since
dx[t] needs g up to there. Threads share nothing, so there are no barriers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.causal_conv1d.kernels.filters import Filter
from dsl_kernels.ops.causal_conv1d.kernels.loading import load_together
from dsl_kernels.ops.causal_conv1d.kernels.passes import Passes, offset_of, thread_number
from dsl_kernels.ops.causal_conv1d.kernels.ring import Ring, Track, ring_bytes
from dsl_kernels.ops.device.bits import choose, opaque, split_index
from dsl_kernels.ops.device.launch import await_previous_kernel, can_start_early
from dsl_kernels.ops.device.memory import global_pointer, store_vector
from dsl_kernels.ops.device.rows.vectors import Row, Values, to_values, to_words
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.policy.causal_conv1d.arguments import (
    CHANNELS,
    BackwardCall,
    Call,
    Operand,
    Parameters,
    Plan,
)

T = TypeVar("T")

ID_BYTES = 4


class Span(NamedTuple):
    """A thread's work."""

    batch: Int32
    channel: Int32
    first: Int32
    stop: Int32
    number: Int32
    """Its index among the spans of the whole batch."""

    def has(self, token: Int32) -> Boolean:
        return Uint32(token - self.first) < Uint32(self.stop - self.first)


class Windows(NamedTuple):
    """The latest tokens. `x` and `g` have a window for each channel."""

    x: list[Values]
    g: list[Values]
    ids: list[Uint32]


def slid(window: list[T], latest: T) -> list[T]:
    return [*window[1:], latest]


@dataclass(frozen=True)
class ChannelsLast(Passes):
    def options(self, inputs: int) -> dict[str, Any]:
        sizes = [self.vector_bytes] * inputs + [ID_BYTES] * self.packed
        # Being fit for 512 threads holds each to 128 registers.
        return {
            "smem": ring_bytes(sizes),
            "max_number_threads": (512, 1, 1),
            "min_blocks_per_mp": 1,
        }

    @cute.kernel
    def forward(self, call: Call) -> None:
        span = self.own_span(call.plan)
        await_previous_kernel(can_start_early(self.arch))
        if thread_number() < call.plan.threads:
            ring = self.started_ring(call, span, span.stop, call.x)
            filters, windows = self.filters(call, span), self.empty_windows()
            out = self.track(call.out, span)
            for tile in cutlass.range(ring.tiles(span.stop), unroll=1):
                windows = self.forward_tile(ring, tile, span, out, filters, windows)
            ring.finish()

    @cute.kernel
    def backward(self, call: Call, back: BackwardCall) -> None:
        span = self.own_span(call.plan)
        await_previous_kernel(can_start_early(self.arch))
        if thread_number() < call.plan.threads:
            stop = span.stop + self.history
            ring = self.started_ring(call, span, stop, call.x, back.grad)
            filters, windows = self.filters(call, span), self.empty_windows()
            out, sums = self.track(call.out, span), [self.no_sums()] * CHANNELS
            for tile in cutlass.range(ring.tiles(stop), unroll=1):
                windows, sums = self.backward_tile(ring, tile, span, out, filters, windows, sums)
            ring.finish()
            self.write_parts(back.parts, call.plan, span, sums)

    def forward_tile(
        self, ring: Ring, tile: Int32, span: Span, out: Track, filters: list[Filter], now: Windows
    ) -> Windows:
        for token, words in zip(ring.tokens(tile), ring.take(tile), strict=True):
            now = self.advanced(now, words)
            self.store(out, span, token, [value for value, _ in self.activated(filters, now)])
        return now

    def backward_tile(
        self,
        ring: Ring,
        tile: Int32,
        span: Span,
        out: Track,
        filters: list[Filter],
        now: Windows,
        sums: list[Filter],
    ) -> tuple[Windows, list[Filter]]:
        for token, words in zip(ring.tokens(tile), ring.take(tile), strict=True):
            now = self.advanced(now, words)
            pairs = zip(to_values(words[1], self.dtype), self.activated(filters, now), strict=True)
            latest = [dy * slope for dy, (_, slope) in pairs]
            now = now._replace(g=[*map(slid, now.g, latest)])
            dx = [each.transposed(g, now.ids) for each, g in zip(filters, now.g, strict=True)]
            self.store(out, span, token - self.history, dx)
            sums = [
                each.plus(choose(span.has(token), g, 0), x, now.ids)
                for each, g, x in zip(sums, latest, now.x, strict=True)
            ]
        return now, sums

    @property
    def vector_bytes(self) -> int:
        return CHANNELS * self.dtype.width // 8

    def own_span(self, plan: Plan) -> Span:
        column, number = split_index(thread_number(), plan.channels // CHANNELS)
        index, batch = split_index(number, plan.spans)
        first = index * plan.span
        stop = cutlass.min(first + plan.span, plan.length)
        return Span(batch, column * CHANNELS, first, stop, number)

    def track(self, operand: Operand, span: Span) -> Track:
        size, offset = self.dtype.width // 8, offset_of(operand, span.batch, span.channel)
        stride = opaque(Int32(operand.token_stride) * size)  # An address is then one instruction.
        return Track(operand.address + offset * size, stride, self.vector_bytes)

    def started_ring(self, call: Call, span: Span, stop: Int32, *inputs: Operand) -> Ring:
        tracks, length = [self.track(each, span) for each in inputs], call.plan.length
        if self.packed:
            ids = call.seq_idx + Int64(span.batch) * Int64(length) * ID_BYTES
            tracks.append(Track(ids, Int32(ID_BYTES), ID_BYTES))
        ring = Ring(tuple(tracks), span.first - self.history, cutlass.min(stop, length))
        ring.start()
        return ring

    def filters(self, call: Call, span: Span) -> list[Filter]:
        channels, (weight, bias) = call.plan.channels, call.parameters
        weights = Row.at(self.weight_dtype, CHANNELS, weight, 0, channels * self.width)
        starts = (span.channel * self.width + i * CHANNELS for i in range(self.width))
        loaded = load_together([(weights, start) for start in starts])
        flat = [value for words in loaded for value in to_values(words, self.weight_dtype)]
        biases = self.biases(Row.at(self.weight_dtype, CHANNELS, bias, 0, channels), span)
        return [Filter(flat[i * self.width :][: self.width], b) for i, b in enumerate(biases)]

    @cute.jit
    def biases(self, row: Row, span: Span) -> Values:
        biases = [Float32(0)] * CHANNELS
        if row.address != 0:
            biases = row.load(span.channel)
        return biases

    def empty_windows(self) -> Windows:
        zeros = [[Float32(0)] * self.width for _ in range(CHANNELS)]
        return Windows(zeros, zeros, [Uint32(0)] * self.width)

    def advanced(self, now: Windows, words: list[Words]) -> Windows:
        x = [*map(slid, now.x, to_values(words[0], self.dtype))]
        return Windows(x, now.g, slid(now.ids, words[-1][0] if self.packed else Uint32(0)))

    def activated(self, filters: list[Filter], now: Windows) -> list[tuple[Float32, Float32]]:
        pairs = zip(filters, now.x, strict=True)
        return [self.activate(each.applied(x, now.ids)) for each, x in pairs]

    @cute.jit
    def store(self, out: Track, span: Span, token: Int32, values: Values) -> None:
        words = to_words(values, self.dtype)
        if span.has(token):
            store_vector(global_pointer(Uint32, out.at(token)), words)

    @cute.jit
    def write_parts(self, parts: Parameters, plan: Plan, span: Span, sums: list[Filter]) -> None:
        index = Int64(span.number) * Int64(plan.channels) + Int64(span.channel)
        if parts.weight != 0:
            weights = [total for each in sums for total in each.weights]
            _store_floats(parts.weight, index * self.width, weights)
        if parts.bias != 0:
            _store_floats(parts.bias, index, [each.bias for each in sums])


def _store_floats(address: Int64, index: Int64, values: Values) -> None:
    for start in range(0, len(values), 4):
        store_vector(global_pointer(Float32, address) + index + start, values[start : start + 4])
