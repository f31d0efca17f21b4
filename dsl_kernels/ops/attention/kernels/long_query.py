"""Attention for long queries: a block on each multiprocessor takes one query tile after another."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dsl_kernels.ops.attention.kernels.call import Call, Variant
from dsl_kernels.ops.attention.kernels.consumer import WARPGROUP, Consumer
from dsl_kernels.ops.attention.kernels.pipeline import Pipeline, Shapes
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.ops.attention.kernels.producer import Loader, Producer
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.policy.attention_launch import QUERY_TILE, Strides

# Registers a thread. The producer's warpgroup hands most of its share to the consumers.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@dataclass(frozen=True)
class LongQuery:
    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        problem, key_tile = call.problem, self.variant.key_tile
        key_heads = problem.heads // problem.group
        query_shape = (problem.q_len, problem.head_dim, problem.heads, problem.batch)
        key_shape = (problem.kv_len, problem.head_dim, key_heads, problem.batch)
        value_shape = (problem.kv_len, problem.value_dim, key_heads, problem.batch)
        if call.plan.prepares != 0:
            Prepare(self.variant).launch(call, stream)
        self.kernel(
            call,
            *self.describe(call.query, query_shape, problem.query, QUERY_TILE),
            *self.describe(call.key, key_shape, problem.key, key_tile),
            *self.describe(call.value, value_shape, problem.value, key_tile),
        ).launch(
            grid=call.plan.blocks,
            block=3 * WARPGROUP,
            smem=Shapes(self.variant).shared_bytes,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.variant.starts_early,
        )

    def describe(
        self, address: Int64, shape: tuple[Int32, ...], strides: Strides, rows: int
    ) -> Any:
        """A tensor's TMA descriptor, and the coordinates that go with it."""
        start = cute.make_ptr(self.variant.dtype, address, cute.AddressSpace.gmem, assumed_align=16)
        batch, head, row = (cute.assume(stride, divby=8) for stride in strides)
        tensor = cute.make_tensor(start, cute.make_layout(shape, stride=(row, 1, head, batch)))
        layout = cute.select(Shapes(self.variant).layout(rows, 1), (0, 1))
        operation = cpasync.CopyBulkTensorTileG2SOp()
        return cpasync.make_tiled_tma_atom(operation, tensor, layout, (rows, self.variant.width))

    @cute.kernel
    def kernel(
        self,
        call: Call,
        query_atom: cute.CopyAtom,
        query: cute.Tensor,
        key_atom: cute.CopyAtom,
        key: cute.Tensor,
        value_atom: cute.CopyAtom,
        value: cute.Tensor,
    ) -> None:
        pipeline, scoring = Pipeline.of(Shapes(self.variant)), Scoring(self.variant, call)
        thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
        if warp == 0:
            cpasync.prefetch_descriptor(query_atom)
            cpasync.prefetch_descriptor(key_atom)
            cpasync.prefetch_descriptor(value_atom)
            with cute.arch.elect_one():
                pipeline.initialise()
        cute.arch.sync_threads()
        await_previous_kernel()

        if warp < 4:
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if warp == 0:
                Producer(
                    call,
                    scoring.mask,
                    pipeline,
                    Loader(query_atom, query, pipeline.queries),
                    Loader(key_atom, key, pipeline.keys),
                    Loader(value_atom, value, pipeline.values),
                ).run()
        else:
            cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            Consumer(scoring, pipeline, (warp >> 2) - 1, thread - WARPGROUP).run()
