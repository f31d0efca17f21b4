"""The sums over slots that no product takes. Each is in float32, and in a fixed order."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, tile_count
from dsl_kernels.ops.device.gemm.runs import RUN, Row
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, shared_pointer
from dsl_kernels.ops.device.rows.vectors import to_values, to_words
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.experts.kernels.sorting import floats, integers
from dsl_kernels.policy.experts.arguments import Call, Gradients
from dsl_kernels.policy.gemm import COLUMNS, ROWS

Values = list[Float32]

_THREADS, _WARPS, _AT_ONCE = 128, 16, 4


@dataclass(frozen=True)
class TokenSums:
    """A thread takes a run of one token, and sums it over that token's slots."""

    dtype: Any
    is_weighted: bool

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        grid = call.problem.tokens, tile_count(call.problem.width, RUN * _THREADS), 1
        self.kernel(call).launch(grid=grid, block=_THREADS, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Call) -> None:
        token, part, _ = cute.arch.block_idx()
        column, sums = (part * _THREADS + cute.arch.thread_idx()[0]) * RUN, [Float32(0.0)] * RUN
        follow_previous_kernel()
        for first in cutlass.range(0, call.problem.chosen, _AT_ONCE, unroll=1):
            sums = self._added(call, token, column, first, sums)
        Row.of(call.out, token, call.problem.width).store(column, to_words(sums, self.dtype))

    def _added(self, call: Call, token: Int32, column: Int32, first: Int32, sums: Values) -> Values:
        chosen, terms = call.problem.chosen, []
        for choice in (first + i for i in range(_AT_ONCE)):
            slot = Int32(
                integers(call.tables.slot_of)[token * chosen + cutlass.min(choice, chosen - 1)]
            )
            is_real, slot = (choice < chosen) & (slot >= 0), cutlass.max(slot, 0)
            weight = floats(call.tables.weight_of)[slot] if self.is_weighted else 1.0
            terms.append(
                (is_real, weight, Row.of(call.rows, slot, call.problem.width).load(column))
            )
        return _plus(sums, terms, self.dtype)


@dataclass(frozen=True)
class ExpertSums:
    """A bias's gradient. A block takes 32 runs of one expert, and its warps share the slots."""

    dtype: Any
    is_gathered: bool
    """Whether the rows are those of the slots' tokens, times the router's weights."""

    @cute.jit
    def launch(self, call: Call, rows: Int64, width: Int32, out: Int64, stream: CUstream) -> None:
        self.kernel(call, rows, width, out).launch(
            grid=(tile_count(width, RUN * WARP), call.problem.experts, 1),
            block=_WARPS * WARP,
            smem=4 * RUN * _WARPS * WARP,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Call, rows: Int64, width: Int32, out: Int64) -> None:
        (part, expert, _), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
        column, sums = (part * WARP + cute.arch.lane_idx()) * RUN, [Float32(0.0)] * RUN
        spans, posted = integers(call.tables.spans), as_array(shared_pointer(Float32))
        follow_previous_kernel()
        start = spans[2 * expert]
        end = start + spans[2 * expert + 1]
        for first in cutlass.range(
            start + (thread >> 5) * _AT_ONCE, end, _WARPS * _AT_ONCE, unroll=1
        ):
            sums = self._added(call, rows, width, column, first, end, sums)
        for i in cutlass.range_constexpr(RUN):
            posted[i * _WARPS * WARP + thread] = sums[i]
        cute.arch.sync_threads()
        if thread < WARP:
            Row.of(out, expert, width).store(column, to_words(_totals(posted, thread), self.dtype))

    def _added(
        self,
        call: Call,
        rows: Int64,
        width: Int32,
        column: Int32,
        first: Int32,
        end: Int32,
        sums: Values,
    ) -> Values:
        terms = []
        for slot in (first + i for i in range(_AT_ONCE)):
            row, weight = cutlass.min(slot, end - 1), 1.0
            if self.is_gathered:
                row, weight = (
                    integers(call.tables.token_of)[row],
                    floats(call.tables.weight_of)[row],
                )
            terms.append((slot < end, weight, Row.of(rows, row, width).load(column)))
        return _plus(sums, terms, self.dtype)


@dataclass(frozen=True)
class RouterGradient:
    """A warp takes an entry. It sums the parts that the products left, and `g . down_bias`."""

    dtype: Any

    @cute.jit
    def launch(self, call: Call, gradients: Gradients, stream: CUstream) -> None:
        blocks = tile_count(call.problem.tokens * call.problem.chosen, _WARPS)
        self.kernel(call, gradients).launch(
            grid=blocks, block=_WARPS * WARP, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, call: Call, gradients: Gradients) -> None:
        problem, lane, out = call.problem, cute.arch.lane_idx(), floats(gradients.of_weights)
        entry = cute.arch.block_idx()[0] * _WARPS + (cute.arch.thread_idx()[0] >> 5)
        follow_previous_kernel()
        if entry < problem.tokens * problem.chosen:
            slot, total = Int32(integers(call.tables.slot_of)[entry]), Float32(0.0)
            parts = choose(slot >= 0, tile_count(problem.inner, COLUMNS), 0)
            for part in cutlass.range(lane, parts, WARP, unroll=1):
                total += floats(gradients.parts)[Int64(slot) * Int64(parts) + Int64(part)]
            if (slot >= 0) & (call.parameters.down_bias != 0):
                expert = integers(call.tables.tiles)[2 * (slot // ROWS)]
                for column in cutlass.range(lane * RUN, problem.width, WARP * RUN, unroll=2):
                    total += self._dot(
                        call, gradients.of_out, entry // problem.chosen, expert, column
                    )
            for level in cutlass.range_constexpr(5):
                total += warp.from_partner(total, 1 << level)
            if lane == 0:
                out[entry] = total

    def _dot(self, call: Call, grad: Int64, token: Int32, expert: Int32, column: Int32) -> Float32:
        places = (grad, token), (call.parameters.down_bias, expert)
        runs = (
            to_values(Row.of(rows, row, call.problem.width).load(column), self.dtype)
            for rows, row in places
        )
        return sum(x * y for x, y in zip(*runs, strict=True))


def _plus(sums: Values, terms: list[tuple[Any, Any, Any]], dtype: Any) -> Values:
    """Each term is whether it counts, its weight, and its run. One that does not may hold NaN."""
    for counts, weight, run in terms:
        values = to_values(run, dtype)
        sums = [choose(counts, x + weight * y, x) for x, y in zip(sums, values, strict=True)]
    return sums


def _totals(posted: cute.Tensor, lane: Int32) -> Values:
    return [sum(posted[(i * _WARPS + w) * WARP + lane] for w in range(_WARPS)) for i in range(RUN)]
