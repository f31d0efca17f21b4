"""Attention for long queries: a block on each multiprocessor takes one query tile after another.

For each tile of keys that the queries can see, with m the greatest score so far in each row:

    S = Q @ K.T      P = exp(S - m)      O = O * exp(m_before - m) + P @ V

One producer warp finds those tiles and loads them. Two consumer warpgroups each take half of the
queries. They wait for the producer's stages, and for each other only at the exponentials:

    producer     K(n+1), V(n)                       K(n+2), V(n+1)
    consumer 0   S(n), O += P(n-1) V | P(n)       | S(n+1), O += P(n) V | P(n+1)
    consumer 1   P(n-1)              | S(n), O += P(n-1) V | P(n)       | ...
"""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.forward import bias_tiles
from dsl_kernels.ops.attention.kernels.forward.consumer import Consumer
from dsl_kernels.ops.attention.kernels.forward.pipeline import Pipeline, storage
from dsl_kernels.ops.attention.kernels.forward.producer import Producer
from dsl_kernels.ops.attention.kernels.operands import operand_maps
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.policy.attention.arguments import Call

# Registers per thread. The producer's warpgroup gives most of its registers to the consumers.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


@dataclass(frozen=True)
class LongQuery:
    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        Scoring(self.variant, call).mask.launch_first(stream)
        if call.plan.prepares != 0:
            Prepare(self.variant).launch(call, stream)
        maps = *operand_maps(self.variant, call), bias_tiles.tensor_map(self.variant, call)
        self.kernel(call, *maps).launch(
            grid=call.plan.blocks,
            block=3 * WARPGROUP,
            smem=storage(self.variant).size_in_bytes(),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=self.variant.uses_pdl,
        )

    @cute.kernel
    def kernel(
        self, call: Call, queries: TensorMap, keys: TensorMap, values: TensorMap, biases: Any
    ) -> None:
        pipeline, scoring = Pipeline.allocate(self.variant), Scoring(self.variant, call)
        thread, warp = cute.arch.thread_idx()[0], cute.arch.warp_idx()
        if warp == 0:
            queries.prefetch()
            keys.prefetch()
            values.prefetch()
            with cute.arch.elect_one():
                pipeline.initialise()
        cute.arch.sync_threads()
        await_previous_kernel()

        if warp < 4:
            cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
            if warp == 0:
                Producer(call, scoring.mask, pipeline, queries, keys, values, biases).run()
        else:
            cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS)
            Consumer(scoring, pipeline, (warp >> 2) - 1, thread - WARPGROUP).run()
