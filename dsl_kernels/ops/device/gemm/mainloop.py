"""The kernel. Its parts are fixed when it is compiled, and each is given the same `call`."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.device.gemm.loaders import Gathered, Share, Tiled
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma
from dsl_kernels.ops.device.tensor_cores.ring import Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import shared_struct
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.gemm import COLUMNS, ROWS

_STAGES = 4
_MULTIPLYING_WARPS = ROWS // wgmma.ROWS * WARPGROUP // WARP
_LOADING_REGISTERS, _MULTIPLYING_REGISTERS = 56, 224


class Tile(NamedTuple):
    row: Int32
    column: Int32
    """These two count tiles."""
    group: Int32
    first_step: Int32
    steps: Int32
    rows: Int32
    """A warpgroup that has none of the first `rows` rows leaves its half of the tile alone."""


class Schedule(Protocol):
    @property
    def has_empty_tiles(self) -> bool: ...
    def count(self, call: Any) -> Int32: ...
    def tile(self, call: Any, number: Int32) -> Tile: ...


class Epilogue(Protocol):
    def prefetch(self, call: Any, tile: Tile, row: Int32) -> None:
        """Runs before the tile's products, for each row that `finish` will get."""

    def finish(self, call: Any, tile: Tile, row: Int32, first: Int32, runs: list[Words]) -> None:
        """Four lanes share a rounded row. This one's runs start at the tile's column `first`."""


@dataclass(frozen=True)
class Gemm:
    dtype: Any
    left: Tiled | Gathered
    right: Tiled | Gathered
    schedule: Schedule
    epilogue: Epilogue

    @property
    def storage(self) -> Any:
        left, right = (each.tiles(self.dtype, _STAGES).field for each in (self.left, self.right))
        return shared_struct(left=left, right=right, barriers=barrier_field(_STAGES))

    @cute.jit
    def launch(self, call: Any, left: Any, right: Any, blocks: Int32, stream: CUstream) -> None:
        sources = self.left.source(self.dtype, left), self.right.source(self.dtype, right)
        self.kernel(call, sources).launch(
            grid=blocks,
            block=WARPGROUP + _MULTIPLYING_WARPS * WARP,
            smem=self.storage.size_in_bytes(),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Any, sources: Any) -> None:
        shared, warp = SmemAllocator().allocate(self.storage), cute.arch.warp_idx()
        left = self.left.tiles(self.dtype, _STAGES).ring(shared.left, shared.barriers)
        right = self.right.tiles(self.dtype, _STAGES).ring(shared.right, shared.barriers)
        if warp == 0:
            with cute.arch.elect_one():
                left.initialise(_MULTIPLYING_WARPS, self.left.writers + self.right.writers)
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        follow_previous_kernel()
        block = _Block(self, call, left, right)
        if warp < WARPGROUP // WARP:
            cute.arch.setmaxregister_decrease(_LOADING_REGISTERS)
            if warp < self.loading_warps:
                block.load(sources)
        else:
            cute.arch.setmaxregister_increase(_MULTIPLYING_REGISTERS)
            block.multiply()

    @property
    def loading_warps(self) -> int:
        return max(self.left.loading_warps, self.right.loading_warps)


@dataclass(frozen=True)
class _Block:
    gemm: Gemm
    call: Any
    left: Ring
    right: Ring
    """It shares the barriers of `left`."""

    @cute.jit
    def load(self, sources: Any) -> None:
        count, (first, end, stride) = Uint32(0), self._numbers()
        for number in cutlass.range(first, end, stride, unroll=1):
            tile = self.gemm.schedule.tile(self.call, number)
            rows = self._look_up(sources, tile, None)
            for step in cutlass.range(tile.steps, unroll=1):
                self._load_step(sources, tile, rows, count + Uint32(step), tile.first_step + step)
            count += Uint32(tile.steps)
        cute.arch.inline_ptx("cp.async.wait_all;")

    def _numbers(self) -> tuple[Int32, Int32, Int32]:
        return (
            cute.arch.block_idx()[0],
            self.gemm.schedule.count(self.call),
            cute.arch.grid_dim()[0],
        )

    def _look_up(self, sources: Any, tile: Tile, step: Int32 | None) -> list[list[Int32]]:
        left, right = _shares(tile)
        return [
            self.gemm.left.look_up(sources[0], left, step),
            self.gemm.right.look_up(sources[1], right, step),
        ]

    def _load_step(self, sources: Any, tile: Tile, rows: Any, count: Uint32, step: Int32) -> None:
        own, (left, right) = self._look_up(sources, tile, step), _shares(tile)
        self.left.await_empty(count)
        self.gemm.right.load(sources[1], self.right, count, right, step, rows[1] or own[1])
        self.gemm.left.load(sources[0], self.left, count, left, step, rows[0] or own[0])

    @cute.jit
    def multiply(self) -> None:
        count, (first, end, stride) = Uint32(0), self._numbers()
        for number in cutlass.range(first, end, stride, unroll=1):
            tile = self.gemm.schedule.tile(self.call, number)
            if _half() * wgmma.ROWS >= tile.rows:
                for step in cutlass.range(tile.steps, unroll=1):
                    self.left.await_full(count + Uint32(step))
                    self.left.release(count + Uint32(step))
            elif cutlass.const_expr(not self.gemm.schedule.has_empty_tiles) or tile.steps > 0:
                self._multiply_tile(tile, count)
            else:
                self._finish(tile, fragment.zeros(COLUMNS))
            count += Uint32(tile.steps)

    @cute.jit
    def _multiply_tile(self, tile: Tile, count: Uint32) -> None:
        sums = fragment.empty(COLUMNS)
        self._prefetch(tile)
        self._start(sums, count, accumulate=False)
        for step in cutlass.range(1, tile.steps, unroll=1):
            self._start(sums, count + Uint32(step), accumulate=True)
            wgmma.wait(pending=1)
            self.left.release(count + Uint32(step - 1))
        wgmma.wait(pending=0)
        self.left.release(count + Uint32(tile.steps - 1))
        self._finish(tile, sums)

    def _start(self, sums: cute.Tensor, count: Uint32, *, accumulate: bool) -> None:
        gemm = self.gemm
        self.left.await_full(count)
        left = gemm.left.operand(self.left.tile(count), wgmma.ROWS, _half())
        right = gemm.right.operand(self.right.tile(count), COLUMNS, 0)
        wgmma.start(sums, left, right, accumulate=accumulate)

    def _rows(self, tile: Tile) -> list[Int32]:
        upper = tile.row * ROWS + fragment.first_row(cute.arch.thread_idx()[0] - WARPGROUP)
        return [upper, upper + 8]

    def _prefetch(self, tile: Tile) -> None:
        for row in self._rows(tile):
            self.gemm.epilogue.prefetch(self.call, tile, row)

    def _finish(self, tile: Tile, sums: cute.Tensor) -> None:
        lane = cute.arch.lane_idx()
        for row, runs in zip(
            self._rows(tile), fragment.in_runs(sums, self.gemm.dtype, lane), strict=True
        ):
            self.gemm.epilogue.finish(self.call, tile, row, 8 * (lane & 3), runs)


def _half() -> Int32:
    return (cute.arch.warp_idx() >> 2) - 1


def _shares(tile: Tile) -> tuple[Share, Share]:
    return Share(tile.row, tile.group), Share(tile.column, tile.group)
