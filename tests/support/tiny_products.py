"""C = A @ B.T in float32, written twice with only the tensor-core toolkit. 8 must divide K."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, Uint8, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import placeholder
from dsl_kernels.ops.device.memory import as_array, global_pointer
from dsl_kernels.ops.device.tensor_cores import fragment, mma, wgmma
from dsl_kernels.ops.device.tensor_cores.ring import Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import shared_struct
from dsl_kernels.ops.device.tensor_cores.swizzled import Tiles
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.sizes import Wide

SIDE, STAGES, BLOCKS = 64, 3, 2
CONSUMER_WARPS = wgmma.WARPGROUP // WARP


class Problem(NamedTuple):
    a: Wide
    b: Wide
    c: Wide
    m: int
    n: int
    k: int


def build(spec):
    kind = {"wgmma": Persistent, "mma": Synchronous}[dict(spec.rung)["family"]]
    return kind(FLOATS[spec.dtype]).launch, (placeholder(Problem), cute.runtime.make_fake_stream())


def tiles_in(problem):
    return tile_count(problem.m, SIDE) * tile_count(problem.n, SIDE)


def corner_of(problem, tile):
    """The tile's row and column, counted in tiles."""
    return split_index(tile, tile_count(problem.m, SIDE))


@cute.jit
def write(problem, total, row: Int32, column: Int32):
    thread = cute.arch.thread_idx()[0]
    out = as_array(global_pointer(Float32, problem.c))
    for i in cutlass.range_constexpr(cute.size(total)):
        y = row * SIDE + fragment.first_row(thread) + 8 * fragment.row_of(i)
        x = column * SIDE + fragment.first_column(thread) + fragment.column_of(i)
        if (y < problem.m) & (x < problem.n):
            out[y * problem.n + x] = total[i]


@dataclass(frozen=True)
class Persistent:
    """One warp loads tiles with TMA, and a warpgroup multiplies them. A block takes many tiles."""

    dtype: type

    @property
    def tiles(self):
        return Tiles(self.dtype, SIDE, SIDE, STAGES)

    @property
    def storage(self):
        return shared_struct(barriers=barrier_field(STAGES), a=self.tiles.field, b=self.tiles.field)

    @cute.jit
    def launch(self, problem: Problem, stream):
        a = TensorMap.of(self.tiles, problem.a, (problem.m, problem.k), [Int64(problem.k)])
        b = TensorMap.of(self.tiles, problem.b, (problem.n, problem.k), [Int64(problem.k)])
        self.kernel(problem, a, b).launch(
            grid=BLOCKS,
            block=wgmma.WARPGROUP + WARP,
            smem=self.storage.size_in_bytes(),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, problem: Problem, a: TensorMap, b: TensorMap):
        shared = SmemAllocator().allocate(self.storage)
        rings = [self.tiles.ring(each, shared.barriers) for each in (shared.a, shared.b)]
        loop, warp = Mainloop(problem, a, b, *rings), cute.arch.warp_idx()
        if warp == CONSUMER_WARPS:
            loop.prepare()
        cute.arch.sync_threads()
        if warp == CONSUMER_WARPS:
            loop.produce()
        else:
            loop.consume()


@dataclass(frozen=True)
class Mainloop:
    problem: Problem
    a_source: TensorMap
    b_source: TensorMap
    a: Ring
    b: Ring
    """It shares the barriers of `a`."""

    def prepare(self):
        self.a_source.prefetch()
        self.b_source.prefetch()
        with cute.arch.elect_one():
            self.a.initialise(CONSUMER_WARPS, writers=2)
            cute.arch.mbarrier_init_fence()

    @cute.jit
    def produce(self):
        count = Uint32(0)
        for tile in cutlass.range(cute.arch.block_idx()[0], tiles_in(self.problem), BLOCKS):
            row, column = corner_of(self.problem, tile)
            for depth in cutlass.range(tile_count(self.problem.k, SIDE)):
                self.a.await_empty(count)
                self.a_source.load(self.a, count, (row, depth))
                self.b_source.load(self.b, count, (column, depth))
                count += Uint32(1)

    @cute.jit
    def consume(self):
        count = Uint32(0)
        for tile in cutlass.range(cute.arch.block_idx()[0], tiles_in(self.problem), BLOCKS):
            total = fragment.zeros(SIDE)
            for _depth in cutlass.range(tile_count(self.problem.k, SIDE)):
                self.multiply(total, count)
                count += Uint32(1)
            write(self.problem, total, *corner_of(self.problem, tile))

    def multiply(self, total, count):
        self.a.await_full(count)
        a, b = wgmma.plain(self.a.tile(count)), wgmma.plain(self.b.tile(count))
        wgmma.start(total, a, b, accumulate=True)
        wgmma.wait(pending=0)
        self.a.release(count)


@dataclass(frozen=True)
class Synchronous:
    """A block takes one tile. Its four warps copy the operands together, and each has 16 rows."""

    dtype: type

    @cute.jit
    def launch(self, problem: Problem, stream):
        self.kernel(problem).launch(
            grid=tiles_in(problem),
            block=SIDE // mma.STEP * WARP,
            smem=2 * SIDE * mma.row_bytes(SIDE),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, problem: Problem):
        row, column = corner_of(problem, cute.arch.block_idx()[0])
        total = fragment.zeros(SIDE)
        for depth in cutlass.range(0, problem.k, SIDE):
            self.multiply(problem, total, row, column, depth)
        write(problem, total, row, column)

    def multiply(self, problem, total, row, column, depth):
        thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        a = mma.Tile(Int32(cute.arch.get_dyn_smem(Uint8, alignment=16).toint()), SIDE)
        b = a.from_row(SIDE)
        start_copies(a, problem.a, (problem.m, problem.k), row * SIDE, depth)
        start_copies(b, problem.b, (problem.n, problem.k), column * SIDE, depth)
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        own = mma.load_left(a.from_row((thread >> 5) * mma.STEP), lane)
        mma.add_product_with_transpose(self.dtype, total, own, b, lane)
        cute.arch.sync_threads()


def start_copies(tile, address, shape, top, left):
    """Eight threads copy a row of the tile, so the block covers 16 rows at a time."""
    thread, (rows, columns) = cute.arch.thread_idx()[0], shape
    for down in range(0, SIDE, 16):
        y, x = down + (thread >> 3), 8 * (thread & 7)
        row = address + Int64(cutlass.min(top + y, rows - 1) * columns) * fragment.ITEM_SIZE
        mma.start_copy(tile.at(y, x), row, left + x, (top + y < rows) & (left + x < columns))
