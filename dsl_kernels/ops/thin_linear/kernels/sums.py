"""The exchange of partial sums among a block's warps and a cluster's blocks.

Each block posts its own sums where its stages were, and reads the others' from there. A *run* is
four rows of one column. A block's posts are [depth warp][run][column][4], and then the rows' sums
of squares.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from dsl_kernels.ops.device.memory import load_vector, store_vector
from dsl_kernels.ops.device.rows.vectors import Values
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.ops.thin_linear.kernels.block import Block
from dsl_kernels.ops.thin_linear.kernels.norm import Weighting, team_sum
from dsl_kernels.policy.thin_linear.arguments import GROUP, SUM_SIZE, Tiling

RUN = 4


@dataclass(frozen=True)
class Sums:
    block: Block

    @property
    def tiling(self) -> Tiling:
        return self.block.variant.tiling

    def post(self, sums: cute.Tensor) -> None:
        _, strips, groups = sums.shape
        (column_warp, depth_warp), lane = self.block.warp, self.block.lane
        slot, row = column_warp * strips * mma.STEP + (lane >> 2), fragment.first_column(lane)
        start = self._product(depth_warp, row, slot)
        for strip in range(strips):
            for group in range(groups):
                for half in range(2):
                    offset = self._product(0, group * GROUP, strip * mma.STEP + 8 * half)
                    pair = [sums[2 * half + i, strip, group] for i in range(2)]
                    store_vector(self._pointer(start + offset), pair)

    @cute.jit
    def post_squares(self, weighting: Weighting) -> None:
        stages = weighting.stages
        rows = stages.own_rows(self.tiling.rows)
        for number in cutlass.range_constexpr(len(rows)):
            total = team_sum(weighting.squares[number], stages.team_lanes)
            if (stages.own_vectors[0] == 0) & (rows[number] < self.tiling.rows):
                store_vector(self._pointer(self._square(rows[number])), [total])

    def await_posts(self) -> None:
        if self.tiling.splits == 1:
            cute.arch.sync_threads()
            return
        # These fences order only shared memory. The barrier's own would wait for global memory.
        cute.arch.inline_ptx("fence.release.sync_restrict::shared::cta.cluster;")
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def await_readers(self) -> None:
        """A block's shared memory must outlive the other blocks' reads of it."""
        if self.tiling.splits > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def products(self, row: Int32, slot: Int32) -> Values:
        """The finished sums of the run that starts at `row`."""
        start, parts = self._product(0, row, slot), range(self.tiling.depth_warps)
        return self._total([start + self._product(part, 0, 0) for part in parts])

    def squares(self, row: Int32) -> Values:
        return self._total([self._square(row)])

    def _total(self, places: list[Int32]) -> Values:
        runs = [self._read(split, each) for split in range(self.tiling.splits) for each in places]
        return [sum(rest, first) for first, *rest in zip(*runs, strict=True)]

    def _read(self, split: int, place: Int32) -> Values:
        if self.tiling.splits == 1:
            return load_vector(self._pointer(place), RUN)
        return cute.arch.inline_ptx(
            f"{{ .reg .b32 run; mapa.shared::cluster.u32 run, {{$r0}}, {split};"
            "ld.shared::cluster.v4.f32 { {$w0}, {$w1}, {$w2}, {$w3} }, [run]; }",
            write_only_types=[Float32] * RUN,
            read_only_args=[self.block.shared + place * SUM_SIZE],
        )

    def _product(self, part: Int32 | int, row: Int32 | int, slot: Int32 | int) -> Int32 | int:
        run = part * (self.tiling.rows // RUN) + (row >> 2)
        return (run * self.tiling.columns + slot) * RUN + (row & 3)

    def _square(self, row: Int32) -> Int32:
        return self._product(self.tiling.depth_warps, 0, 0) + row

    def _pointer(self, place: Int32) -> cute.Pointer:
        address = self.block.shared + place * SUM_SIZE
        return cute.make_ptr(Float32, address, cute.AddressSpace.smem, assumed_align=SUM_SIZE)
