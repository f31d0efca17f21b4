"""The kernel of the product."""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.thin_linear.kernels.block import Block, Variant
from dsl_kernels.ops.thin_linear.kernels.norm import Weighting
from dsl_kernels.ops.thin_linear.kernels.results import Results
from dsl_kernels.ops.thin_linear.kernels.stages import Stages
from dsl_kernels.ops.thin_linear.kernels.sums import Sums
from dsl_kernels.policy.thin_linear.arguments import Problem


@dataclass(frozen=True)
class Product:
    variant: Variant

    @cute.jit
    def launch(self, problem: Problem, stream: CUstream) -> None:
        tiling = self.variant.tiling
        self.variant.launch(
            self.kernel(problem),
            stream,
            grid=problem.blocks,
            block=tiling.threads,
            cluster=(tiling.splits, 1, 1) if tiling.splits > 1 else None,
            min_blocks_per_mp=tiling.residents,
            smem=problem.shared_bytes,
        )

    @cute.kernel
    def kernel(self, problem: Problem) -> None:
        variant, ahead = self.variant, self.variant.tiling.stages
        block = Block.of(variant, problem)
        stages, sums, results = Stages(block), Sums(block), Results(block)

        variant.await_weights(problem)
        for step in cutlass.range(cutlass.min(block.steps, ahead), unroll=1):
            stages.load_weights(step)

        await_previous_kernel(variant.starts_early)
        for step in cutlass.range(ahead, unroll=1):
            if step < block.steps:
                stages.load_x(step)
            cute.arch.cp_async_commit_group()
        biases, residuals = results.load_biases(), results.load_residuals(results.first_row)

        partial, weighting = stages.zeros(), Weighting.start(stages)
        for step in cutlass.range(block.steps, unroll=1):
            cute.arch.cp_async_wait_group(ahead - 1)
            cute.arch.sync_threads()
            if cutlass.const_expr(variant.norm == "inside"):
                weighting.apply(step)
                cute.arch.sync_threads()
            stages.multiply(partial, step)
            if step + ahead < block.steps:
                cute.arch.sync_threads()
                stages.load_weights(step + ahead)
                stages.load_x(step + ahead)
            cute.arch.cp_async_commit_group()

        cute.arch.sync_threads()
        sums.post(partial)
        if cutlass.const_expr(variant.norm == "inside"):
            sums.post_squares(weighting)
        sums.await_posts()
        results.write(biases, residuals)
        sums.await_readers()
