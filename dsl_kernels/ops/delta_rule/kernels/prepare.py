"""The kernel that finds T, P and the factors. A block of one warpgroup takes a chunk of a head."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels.ops.delta_rule.kernels import chunks, gates
from dsl_kernels.ops.delta_rule.kernels.chunks import Span
from dsl_kernels.ops.delta_rule.kernels.gates import Gate, Table, exp2
from dsl_kernels.ops.delta_rule.kernels.inverse import Inverter
from dsl_kernels.ops.delta_rule.kernels.pair import KEYS, QUERIES, Pair, PairMaps
from dsl_kernels.ops.delta_rule.kernels.tiles import Variant
from dsl_kernels.ops.device.bits import choose, split_index
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, store_vector
from dsl_kernels.ops.device.tensor_cores import fragment, wgmma
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.tensor_cores.ring import barrier_field
from dsl_kernels.ops.device.tensor_cores.storage import array_field, shared_struct
from dsl_kernels.policy.delta_rule.arguments import CHUNK, FACTORS, Call

_ALL_SHARED = 100
"""Four blocks with heads of 128 need all of a multiprocessor's shared memory."""


@dataclass(frozen=True)
class Prepare:
    variant: Variant

    @property
    def storage(self) -> Any:
        return shared_struct(
            pair=self.variant.keys(2).field,
            inverter=Inverter.field(),
            table=array_field(Float32, gates.TABLE_SIZE),
            barriers=barrier_field(1),
        )

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        self.kernel(call, PairMaps.of(self.variant, call)).launch(
            grid=call.problem.slots * call.problem.heads,
            block=wgmma.WARPGROUP,
            smem=self.storage.size_in_bytes(),
            min_blocks_per_mp=4,
            preferred_smem_carveout=_ALL_SHARED,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Call, maps: PairMaps) -> None:
        problem, shared = call.problem, SmemAllocator().allocate(self.storage)
        head, row, from_end = split_index(cute.arch.block_idx()[0], problem.heads, problem.batch)
        # Last chunks come first, so that L2 still holds the first ones when the scan starts.
        slot = (row + 1) * (problem.slots // problem.batch) - 1 - from_end
        pair = Pair.at(self.variant, shared.pair, shared.barriers)
        table = Table(shared.table.data_ptr(), cute.arch.thread_idx()[0])
        inverter = Inverter(Int32(shared.inverter.data_ptr().toint()), table.thread)
        if cute.arch.warp_idx() == 0:
            with cute.arch.elect_one():
                pair.initialise()
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        follow_previous_kernel()

        chunk = chunks.chunk_in(problem, slot)
        if chunk.length > 0:
            if cute.arch.warp_idx() == 0:
                pair.load(maps, problem, chunk, head)
            _Block(self.variant, call, chunk, head, pair, table, inverter).run()
        chunks.clear_padding(problem, slot, head, call.out.address, problem.value_size)


@dataclass(frozen=True)
class _Block:
    variant: Variant
    call: Call
    chunk: Span
    head: Int32
    pair: Pair
    table: Table
    inverter: Inverter

    def run(self) -> None:
        thread, call = self.table.thread, self.call
        gate = Gate.load(self.variant.dtype, call.problem, call.gating, self.chunk, self.head)
        q, k = (wgmma.plain(self.pair.tile(each)) for each in (QUERIES, KEYS))
        n, p = fragment.empty(CHUNK), fragment.empty(CHUNK)
        self.pair.wait()
        squares = self.pair.sum_of_squares(thread)
        norm = gates.inverse_norm(call.gating, squares)
        self.table.post(gate, norm)
        # A row of zeros needs no factor, and a large one could overflow float16.
        self._write_factors(gate, choose(squares == 0.0, Float32(0.0), norm), thread)
        wgmma.start(n, k, k, accumulate=False)
        wgmma.start(p, q, k, accumulate=False)
        cute.arch.sync_threads()
        wgmma.wait(pending=0)

        self._weigh(n, p, thread)
        self._write(p, CHUNK, thread)
        self._write(self.inverter.invert(n), 0, thread)

    @cute.jit
    def _write_factors(self, gate: Gate, norm: Float32, thread: Int32) -> None:
        call, record = self.call, self.chunk.record(self.call.problem, self.head)
        own = as_array(gates.factors_of(call.prepared.factors, record) + (thread & (CHUNK - 1)))
        if thread < CHUNK:
            own[gates.QUERY] = exp2(gate.through) * norm * call.gating.scale
        else:
            own[gates.READ] = -exp2(gate.through) * norm * call.gating.erasure
            own[gates.WRITE] = exp2(gate.total - gate.through) * norm * gate.beta
        if thread < FACTORS - gates.DECAY:
            own[gates.DECAY] = exp2(gate.total)

    def _weigh(self, n: cute.Tensor, p: cute.Tensor, thread: Int32) -> None:
        """Turns K @ K.T into the N for which T inverts I - N, and Q @ K.T into P."""
        rq = [each * self.call.gating.scale for each in self.table.by_row(gates.QUERY_NORM)]
        rk = [each * self.call.gating.erasure for each in self.table.by_row(gates.KEY_NORM)]
        w = self.table.by_column(gates.WEIGHT)
        for i, decay in enumerate(self.table.decays()):
            row, below = fragment.row_of(i), gates.below_diagonal(i, thread)
            n[i] = choose(below > 0, n[i] * -rk[row] * (decay * w[i]), 0.0)
            p[i] = choose(below >= 0, p[i] * rq[row] * (decay * w[i]), 0.0)

    def _write(self, matrix: cute.Tensor, column: int, thread: Int32) -> None:
        record = Int64(self.chunk.record(self.call.problem, self.head))
        corner = fragment.first_row(thread) * (2 * CHUNK) + column + 8 * (thread & 3)
        start = self.call.prepared.matrices + (record * (2 * CHUNK * CHUNK) + corner) * ITEM_SIZE
        for row, runs in enumerate(fragment.in_runs(matrix, self.variant.dtype, thread)):
            for i, run in enumerate(runs):
                offset = (8 * row * 2 * CHUNK + 32 * i) * ITEM_SIZE
                store_vector(global_pointer(Uint32, start + offset), run)
