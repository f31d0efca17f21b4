"""The backward's main launch, which gives each warp its role."""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.attention.kernels.backward.consumer import Consumer
from dsl_kernels.ops.attention.kernels.backward.dq import Adder, DqBuffer, Finisher
from dsl_kernels.ops.attention.kernels.backward.pipeline import Pipeline, storage
from dsl_kernels.ops.attention.kernels.backward.prepare import PrepareBackward
from dsl_kernels.ops.attention.kernels.backward.producer import Producer
from dsl_kernels.ops.attention.kernels.backward.schedule import Schedule
from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.dropout import Dropout
from dsl_kernels.ops.attention.kernels.operands import head_tiles, operand_maps, tensor_map
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.tensor_cores.tma import TensorMap
from dsl_kernels.ops.device.tensor_cores.wgmma import WARPGROUP
from dsl_kernels.policy.attention.backward_arguments import BackwardCall

_PRODUCER_WARP, _FIRST_ADDER_WARP, _FINISHER_WARP, _FIRST_CONSUMER_WARP = 0, 1, 3, 4


def _registers(variant: Variant) -> tuple[int, int]:
    """Returns the registers per thread for the first warpgroup and for the consumers."""
    is_light = variant.width == 64 and variant.score_function is None
    return (104, 200) if is_light else (40, 232)


@dataclass(frozen=True)
class Backward:
    variant: Variant

    @cute.jit
    def launch(self, call: BackwardCall, stream: CUstream) -> None:
        variant, problem = self.variant, call.problem
        shape = (problem.q_len, problem.value_dim, problem.heads, problem.batch)
        tiles = head_tiles(variant, variant.query_tile)
        grad_out = tensor_map(tiles, call.grad_out, shape, call.gradient_strides.out)
        PrepareBackward(variant).launch(call, stream)
        self.kernel(call, *operand_maps(variant, call), grad_out).launch(
            grid=call.plan.blocks,
            block=3 * WARPGROUP,
            smem=storage(variant).size_in_bytes(),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=variant.uses_pdl,
        )

    @cute.kernel
    def kernel(
        self,
        call: BackwardCall,
        queries: TensorMap,
        keys: TensorMap,
        values: TensorMap,
        grad_out: TensorMap,
    ) -> None:
        pipeline, scoring = Pipeline.allocate(self.variant), Scoring(self.variant, call)
        schedule, wants_dq = Schedule(scoring.mask), "q" in self.variant.rung.gradients
        thread, warp = cute.arch.thread_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
        helper_registers, consumer_registers = _registers(self.variant)
        if warp == _PRODUCER_WARP:
            for i in cutlass.range_constexpr(4):
                (queries, keys, values, grad_out)[i].prefetch()
            with cute.arch.elect_one():
                pipeline.initialise()
        cute.arch.sync_threads()
        await_previous_kernel()

        if warp < _FIRST_CONSUMER_WARP:
            cute.arch.setmaxregister_decrease(helper_registers)
            if warp == _PRODUCER_WARP:
                Producer(schedule, pipeline, queries, keys, values, grad_out).run()
            elif cutlass.const_expr(wants_dq):
                if warp == _FINISHER_WARP:
                    Finisher(DqBuffer(schedule), helper_registers).run()
                else:
                    Adder(DqBuffer(schedule), pipeline, warp - _FIRST_ADDER_WARP).run()
        else:
            cute.arch.setmaxregister_increase(consumer_registers)
            dropout = Dropout.of(self.variant, call)
            Consumer(scoring, pipeline, dropout, (warp >> 2) - 1, thread - WARPGROUP).run()
            if cutlass.const_expr(wants_dq):
                Finisher(DqBuffer(schedule), consumer_registers).run()
