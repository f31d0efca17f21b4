"""The kernel for the gradients of q, k, g and beta. A block takes one chunk of one head.

Its three warpgroups first sum their products over the strips of values, and `shares` has the rest:

    queries   dO @ S.T, dO @ Z.T  | scores | dQ
    keys      dV @ S.T, dV @ Z.T  | scores | dK, once it has the writer's
    writer    Z @ dS.T, S . dS    |        | its part of dK, and then dg and dbeta

The writer also fills the table of gates, and its first warp starts all loads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.delta_rule.kernels import chunks, gates, tiles
from dsl_kernels.ops.delta_rule.kernels.gates import Gate, Table
from dsl_kernels.ops.delta_rule.kernels.pair import Pair, PairMaps
from dsl_kernels.ops.delta_rule.kernels.shares import SUMS, Shares
from dsl_kernels.ops.delta_rule.kernels.tiles import SHARED_BYTES, Variant, part_of
from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.elements import to_float32
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.memory import load_vector
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.tensor_cores.ring import Ring, barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import array_field, shared_struct
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.delta_rule.arguments import CHUNK, STRIP, BackwardCall

_WRITER = 2
"""The writer's warpgroup. Each warpgroup's number is also that of its tile among dO, dV and Z."""
_LOADER = _WRITER * WARPGROUP // WARP
_STATE, _GRAD_STATE = range(2)


class Maps(NamedTuple):
    pair: PairMaps
    values: tuple[TensorMap, ...]
    states: tuple[TensorMap, ...]


@dataclass(frozen=True)
class Gradients:
    variant: Variant

    def _storage(self, stages: int) -> Any:
        return shared_struct(
            pair=self.variant.keys(2).field,
            values=self.variant.strips(3 * stages).field,
            states=self.variant.keys(2 * stages).field,
            scores=self.variant.strips(2).field,
            table=array_field(Float32, gates.TABLE_SIZE),
            sums=array_field(Float32, SUMS),
            pair_barriers=barrier_field(1),
            barriers=barrier_field(stages),
        )

    @property
    def stages(self) -> int:
        return 2 if self._storage(2).size_in_bytes() <= SHARED_BYTES else 1

    @cute.jit
    def launch(self, call: BackwardCall, stream: CUstream) -> None:
        self.kernel(call, self._maps(call)).launch(
            grid=call.replay.problem.slots * call.replay.problem.heads,
            block=3 * WARPGROUP,
            smem=self._storage(self.stages).size_in_bytes(),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    def _maps(self, call: BackwardCall) -> Maps:
        variant, replay, reverse = self.variant, call.replay, call.reverse
        values = reverse.vectors.v, reverse.out, replay.out
        return Maps(
            PairMaps.of(variant, replay),
            tuple(tiles.value_map(variant, replay.problem, each) for each in values),
            tuple(tiles.snapshot_map(TensorMap, variant, each) for each in (replay, reverse)),
        )

    def _allocate(self, call: BackwardCall, chunk: chunks.Span, head: Int32) -> "_Block":
        variant, stages = self.variant, self.stages
        shared = SmemAllocator().allocate(self._storage(stages))
        views = (
            variant.strips(3 * stages).view(shared.values),
            variant.keys(2 * stages).view(shared.states),
        )
        values, states = (
            Ring(x, shared.barriers.data_ptr(), stages, read_by_lanes=True) for x in views
        )
        shares = Shares(
            *(call, chunk, head),
            pair=Pair.at(variant, shared.pair, shared.pair_barriers),
            table=Table(shared.table.data_ptr(), cute.arch.thread_idx()[0] & (WARPGROUP - 1)),
            scores=variant.strips(2).view(shared.scores),
            sums=shared.sums.data_ptr(),
            handover=tiles.shared_at(Float32, tiles.address_of(states, Uint32(0))),
        )
        return _Block(variant, shares, values, states)

    @cute.kernel
    def kernel(self, call: BackwardCall, maps: Maps) -> None:
        problem = call.replay.problem
        head, slot = split_index(cute.arch.block_idx()[0], problem.heads)
        await_previous_kernel()
        chunk = chunks.chunk_in(problem, slot)
        block = self._allocate(call, chunk, head)
        if chunk.length > 0:
            block.run(maps)
        chunks.clear_padding(problem, slot, head, call.grad_q, problem.key_size)
        chunks.clear_padding(problem, slot, head, call.grad_k, problem.key_size)
        chunks.clear_padding(problem, slot, head, call.grad_g, Int32(2))
        chunks.clear_padding(problem, slot, head, call.grad_beta, Int32(2))


@dataclass(frozen=True)
class _Block:
    variant: Variant
    shares: Shares
    values: Ring
    states: Ring
    """It shares the barriers of `values`."""

    @property
    def strips(self) -> Int32:
        return tile_count(self.shares.call.replay.problem.value_size, STRIP)

    @cute.jit
    def run(self, maps: Maps) -> None:
        group = cute.arch.warp_idx() >> 2
        if cute.arch.warp_idx() == _LOADER:
            self._start_loads(maps)
        cute.arch.sync_threads()
        if group == _WRITER:
            self._fill_table()
        cute.arch.sync_threads()
        if group == _WRITER:
            self._write(maps)
        else:
            self._read(group)

    def _start_loads(self, maps: Maps) -> None:
        shares = self.shares
        with cute.arch.elect_one():
            shares.pair.initialise()
            self.values.initialise(3 * WARPGROUP // WARP, writers=5)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()
        shares.pair.load(maps.pair, shares.call.replay.problem, shares.chunk, shares.head)
        for strip in range(self.values.stages):
            self._load_if_any(maps, Int32(strip))

    @cute.jit
    def _load_if_any(self, maps: Maps, strip: Int32) -> None:
        if strip < self.strips:
            self._load(maps, strip)

    def _load(self, maps: Maps, strip: Int32) -> None:
        chunk, head, count = self.shares.chunk, self.shares.head, Uint32(strip)
        record = chunk.record(self.shares.call.replay.problem, head)
        self.values.await_empty(count)
        for which, source in enumerate(maps.values):
            tiles.load_chunk(source, part_of(self.values, which), count, chunk, head, strip)
        for which, source in enumerate(maps.states):
            source.load(part_of(self.states, which), count, (0, 0, strip, record))

    def _fill_table(self) -> None:
        shares, call = self.shares, self.shares.call.replay
        gate = Gate.load(self.variant.dtype, call.problem, call.gating, shares.chunk, shares.head)
        shares.pair.wait()
        squares = shares.pair.sum_of_squares(shares.thread)
        shares.table.post(gate, gates.inverse_norm(call.gating, squares))

    @cute.jit
    def _read(self, which: Int32) -> None:
        grad, e = fragment.zeros(self.variant.width), fragment.zeros(CHUNK)
        for strip in cutlass.range(self.strips, unroll=1):
            count = Uint32(strip)
            self._start_product(grad, which, _STATE, count)
            wgmma.start(e, self._value(which, count), self._value(_WRITER, count), accumulate=True)
            wgmma.wait(pending=0)
            self.values.release(count)
        self.shares.read(which, grad, e)

    @cute.jit
    def _write(self, maps: Maps) -> None:
        grad, overlap = fragment.zeros(self.variant.width), Float32(0.0)
        for strip in cutlass.range(self.strips, unroll=1):
            count = Uint32(strip)
            self._start_product(grad, _WRITER, _GRAD_STATE, count)
            overlap += self._overlap(count)
            wgmma.wait(pending=0)
            cute.arch.fence_view_async_shared()
            self.values.release(count)
            if cute.arch.warp_idx() == _LOADER:
                self._load_if_any(maps, strip + self.values.stages)
        self.shares.write(grad, overlap)

    def _value(self, which: Int32 | int, count: Uint32) -> wgmma.Operand:
        return wgmma.plain(part_of(self.values, which).tile(count))

    def _start_product(
        self, into: cute.Tensor, value: Int32 | int, state: int, count: Uint32
    ) -> None:
        self.values.await_full(count)
        snapshot = wgmma.transposed(part_of(self.states, state).tile(count))
        wgmma.start(into, self._value(value, count), snapshot, accumulate=True)

    def _overlap(self, count: Uint32) -> Float32:
        """This thread's part of S . dS. Both tiles are swizzled alike, so their items pair up."""
        starts = [tiles.address_of(part_of(self.states, i), count) for i in (_STATE, _GRAD_STATE)]
        sums = [Float32(0.0)] * 4
        for offset in range(0, STRIP * self.variant.width * ITEM_SIZE, 16 * WARPGROUP):
            own = (tiles.shared_at(Uint32, x + 16 * self.shares.thread + offset) for x in starts)
            state, grad = (to_float32(load_vector(x, 4), self.variant.dtype) for x in own)
            for i, (x, y) in enumerate(zip(state, grad, strict=True)):
                sums[i % 4] += x * y
        return sum(sums)
