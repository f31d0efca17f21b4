"""The last step to a weight's and a bias's gradients: sums down the columns of float32 parts.

The order of the additions follows from the sizes alone, so every run gives the same bits.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.device.bits import choose, tile_count
from dsl_kernels.ops.device.launch import await_previous_kernel, can_start_early
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.device.rows.statistics import Lanes
from dsl_kernels.ops.device.rows.vectors import Dtype, read, write
from dsl_kernels.ops.device.warp import WARP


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
            self.kernel(parts, weight, bias, rows, n).launch(
                grid=(tile_count(n, WARP), choose(bias != 0, Int32(2), 1)),
                block=(WARP, WARP),
                stream=stream,
                use_pdl=can_start_early(self.arch),
            )

    @cute.kernel
    def kernel(self, parts: Int64, weight: Int64, bias: Int64, rows: Int32, n: Int32) -> None:
        (lane, warp, _), (tile, which, _) = cute.arch.thread_idx(), cute.arch.block_idx()
        out = choose(which == 0, weight, bias)
        totals = as_array(cute.arch.alloc_smem(Float32, WARP * (WARP + 1)))
        await_previous_kernel(can_start_early(self.arch))

        total, column = Float32(0), tile * WARP + lane
        if (column < n) & (out != 0):
            for row in cutlass.range(warp, rows, WARP, unroll=4):
                total += read(parts, (Int64(which) * rows + row) * n + column)
        totals[warp * (WARP + 1) + lane] = total
        cute.arch.sync_threads()

        (total,) = Lanes(Int32(WARP)).sums(totals[lane * (WARP + 1) + warp])
        if (lane == 0) & (tile * WARP + warp < n) & (out != 0):
            write(out, tile * WARP + warp, total, self.dtype)
