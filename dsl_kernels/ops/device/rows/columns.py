"""Sums float32 partial sums down their columns, to finish a weight's and a bias's gradients.

The order of the additions depends only on the sizes, so every run gives the same bits.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.launch import (
    can_start_early,
    follow_previous_kernel,
)
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.device.rows.statistics import Lanes
from dsl_kernels.ops.device.rows.vectors import Dtype, read, write
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.rows.arguments import MOST_THREADS


@dataclass(frozen=True)
class ColumnSums:
    dtype: Dtype
    arch: str

    @cute.jit
    def launch(
        self, parts: Int64, weight: Int64, bias: Int64, rows: Int32, n: Int32, stream: CUstream
    ) -> None:
        """`parts` has shape `(2, rows, n)`. A gradient at address 0 is left out."""
        if (weight | bias) != 0:
            # With few columns, narrower blocks give a larger grid. Each block then reads one
            # 32-byte sector per row.
            columns = choose(n > 1024, Int32(WARP), 8)
            self.kernel(parts, weight, bias, rows, n).launch(
                grid=((n + columns - 1) // columns, choose(bias != 0, Int32(2), 1)),
                block=(columns, MOST_THREADS // columns),
                stream=stream,
                use_pdl=can_start_early(self.arch),
            )

    @cute.kernel
    def kernel(self, parts: Int64, weight: Int64, bias: Int64, rows: Int32, n: Int32) -> None:
        (across, down, _), (columns, turns, _) = cute.arch.thread_idx(), cute.arch.block_dim()
        tile, which, _ = cute.arch.block_idx()
        out = choose(which == 0, weight, bias)
        totals = as_array(cute.arch.alloc_smem(Float32, MOST_THREADS + WARP))
        follow_previous_kernel(can_start_early(self.arch))

        total, column = Float32(0), tile * columns + across
        if (column < n) & (out != 0):
            for i in cutlass.range((rows - down + turns - 1) // turns, unroll=4):
                total += read(parts, (Int64(which) * rows + down + i * turns) * n + column)
        totals[across * (turns + 1) + down] = total
        cute.arch.sync_threads()

        lane, warp = cute.arch.lane_idx(), (down * columns + across) // WARP
        if (warp < columns) & (tile * columns + warp < n) & (out != 0):
            total = Float32(0)
            for turn in cutlass.range(lane, turns, WARP, unroll=1):
                total += totals[warp * (turns + 1) + turn]
            (total,) = Lanes(Int32(WARP)).sums(total)
            if lane == 0:
                write(out, tile * columns + warp, total, self.dtype)
