"""Finds the tiles that an additive mask hides with finite values, such as -10000 or `finfo.min`.

A finite value alone does not hide a key: the whole row may have that value, or a large score may
make up for it. So each tile with such values, called *faint*, gets a *gap*. For each row, take the
greatest mask value in the whole row minus the greatest one in the tile. The gap is the least of
those differences. Two scores differ by at most

    2 * scale * max |q| * max |k|

and where the gap exceeds that bound by a margin, every weight in the tile is 0 in float32.
"""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Query, Variant
from dsl_kernels.ops.attention.kernels.masks.base import HIDES, PARTIAL, PREPARE_THREADS, SHOWS
from dsl_kernels.ops.attention.kernels.masks.dense import DenseMask, or_across_block
from dsl_kernels.ops.attention.kernels.masks.norms import Norms
from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.attention.arguments import RUN

# Extra flags in a tile's state. FAINT: the tile has finite values that may hide it. NEEDS_NORMS:
# some of those are close enough to 0 that the answer depends on the norms of q and k.
FAINT, NEEDS_NORMS = 4, 8

_MARGIN = 104.0
"""exp(-104) rounds to 0 in float32."""
_BEYOND_ANY_SCORE = 2.0**62
_WARPS = PREPARE_THREADS // WARP
_BLOCKS_A_MULTIPROCESSOR = 4

_greater = partial(cute.arch.fmax, nan=True)


def flags(run: list[Float32]) -> Int32:
    peak = reduce(_greater, run)
    found = choose(peak > -_BEYOND_ANY_SCORE, Int32(FAINT | NEEDS_NORMS), FAINT)
    return choose((peak < -_MARGIN) & (peak > -math.inf), found, 0)


@dataclass(frozen=True)
class FaintTiles:
    """Keeps, in scratch, each row's greatest mask value in each partial tile, and then the gaps."""

    mask: DenseMask

    @cute.jit
    def keep_peak(self, query: Query, key: Int32, run: list[Float32], thread: Int32) -> None:
        """Stores a row's greatest value in one tile. Neighbouring lanes hold that row's runs."""
        variant, peak = self.mask.variant, reduce(_greater, run)
        lanes = variant.key_tile // RUN
        for level in cutlass.range_constexpr(lanes.bit_length() - 1):
            peak = _greater(peak, warp.from_partner(peak, 1 << level))
        number = self.mask.number_at(query, Int32(Uint32(key) // variant.key_tile))
        if thread & (lanes - 1) == 0:
            store_vector(self._peaks(number) + (query.row & (variant.query_tile - 1)), [peak])

    @cute.jit
    def state(self, number: Int64) -> Int32:
        state = Int32(self.mask.state_of(number)[0])
        if (state & FAINT) != 0:
            difference = Norms(self.mask.variant, self.mask.call).greatest_score_difference()
            needed = cute.arch.fmin(difference + _MARGIN, _BEYOND_ANY_SCORE)
            state = choose(as_array(self._gap(number))[0] > needed, Int32(HIDES), PARTIAL)
        return state

    @cute.jit
    def flags_of_all(self, thread: Int32) -> Int32:
        found = Int32(0)
        for number in cutlass.range(thread, self.mask.layout.grid.size, PREPARE_THREADS, unroll=8):
            found |= Int32(self.mask.state_of(Int64(number))[0])
        return or_across_block(found, thread)

    @cute.jit
    def write_gaps(self, plane: Query, row: Int32, thread: Int32) -> None:
        """Writes the gaps of one row of tiles.

        A warp takes one tile at a time, and each lane takes a few of that tile's rows.
        """
        columns, height = self.mask.layout.grid.columns, self.mask.variant.query_tile
        own, lane, first = height // WARP, thread & (WARP - 1), thread >> 5
        best = [Float32(-math.inf)] * own
        for column in cutlass.range(first, columns, _WARPS, unroll=4):
            peaks = self._read_peaks(self.mask.tile_number(plane, row, column), lane)
            best = list(map(_greater, best, peaks))

        posted = cute.arch.alloc_smem(Float32, _WARPS * height, alignment=16) + lane * own
        store_vector(posted + first * height, best)
        cute.arch.sync_threads()
        for other in cutlass.range_constexpr(_WARPS):
            best = list(map(_greater, best, load_vector(posted + other * height, own)))
        cute.arch.sync_threads()

        for column in cutlass.range(first, columns, _WARPS, unroll=4):
            number = self.mask.tile_number(plane, row, column)
            gap = _least_gap(best, self._read_peaks(number, lane))
            if lane == 0:
                store_vector(self._gap(number), [gap])

    def _read_peaks(self, number: Int64, lane: Int32) -> list[Float32]:
        """Returns this lane's row peaks. Only partial tiles store them; others have 0 or -inf."""
        own, state = self.mask.variant.query_tile // WARP, self.mask.state_of(number)[0] & PARTIAL
        uniform = choose(state == SHOWS, Float32(0), -math.inf)
        stored = load_vector(self._peaks(number) + lane * own, own)
        return [choose(state == PARTIAL, peak, uniform) for peak in stored]

    def _peaks(self, number: Int64) -> cute.Pointer:
        start = global_pointer(Float32, self.mask.call.scratch + self.mask.call.plan.data_offset)
        return start + number * self.mask.variant.query_tile

    def _gap(self, number: Int64) -> cute.Pointer:
        return self._peaks(Int64(self.mask.layout.grid.size)) + number


def _least_gap(best: list[Float32], peaks: list[Float32]) -> Float32:
    """Returns the least gap over the warp's rows. A NaN gives 0, so that the tile is computed."""
    gaps = [
        choose(peak == -math.inf, Float32(math.inf), cute.arch.fmax(top - peak, 0.0))
        for top, peak in zip(best, peaks, strict=True)
    ]
    # Non-negative floats are ordered like their bit patterns.
    least = reduce(cute.arch.fmin, gaps).bitcast(Int32)
    return Int32(cute.arch.warp_redux_sync(least, "min")).bitcast(Float32)


@dataclass(frozen=True)
class MeasureGaps:
    """The kernel that runs after the tiles are classified. It exits early if no tile is faint."""

    kind: type[DenseMask]
    variant: Variant

    @cute.jit
    def launch(self, call: Any, stream: CUstream) -> None:
        blocks = call.plan.blocks * _BLOCKS_A_MULTIPROCESSOR
        self.kernel(call).launch(grid=blocks, block=PREPARE_THREADS, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Any) -> None:
        tiles, grid = FaintTiles(self.kind(self.variant, call)), call.mask.layout.grid
        block, blocks = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        thread, rows = cute.arch.thread_idx()[0], grid.batches * grid.heads * grid.rows
        follow_previous_kernel()
        found = tiles.flags_of_all(thread)
        if (found & FAINT) != 0:
            for number in cutlass.range(block, rows, blocks, unroll=1):
                row, head, batch = split_index(number, grid.rows, grid.heads)
                tiles.write_gaps(Query(batch, head, Int32(0)), row, thread)
        if (found & NEEDS_NORMS) != 0:
            Norms(self.variant, call).measure(block, blocks, thread)
