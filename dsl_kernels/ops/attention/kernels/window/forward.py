"""The forward kernel for small windows: O = softmax(S) @ V."""

from dataclasses import dataclass
from functools import partial

from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.forward.output import write_statistics
from dsl_kernels.ops.attention.kernels.forward.softmax import exponentiate_whole_rows, normaliser
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.attention.kernels.window.block import (
    CARVEOUT,
    STAGES,
    THREADS,
    Block,
    Operand,
    Place,
    operands_of,
    tile_bytes,
)
from dsl_kernels.ops.device.launch import await_previous_kernel
from dsl_kernels.ops.device.tensor_cores import fragment, mma
from dsl_kernels.policy.attention.arguments import WINDOW_BLOCKS, Call


@dataclass(frozen=True)
class WindowForward:
    variant: Variant

    @cute.jit
    def launch(self, call: Call, stream: CUstream) -> None:
        self.kernel(call).launch(
            grid=call.plan.blocks,
            block=THREADS,
            smem=STAGES * 3 * tile_bytes(self.variant.width),
            min_blocks_per_mp=WINDOW_BLOCKS[self.variant.width],
            preferred_smem_carveout=CARVEOUT,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Call) -> None:
        block = Block.of(Scoring(self.variant, call))
        await_previous_kernel()
        block.for_each_window(operands_of(call), partial(_attend, block))


def _attend(block: Block, place: Place, tiles: list[mma.Tile], bias: cute.Tensor) -> None:
    (queries, keys, values), variant, call = tiles, block.scoring.variant, block.scoring.call
    p, acc_o = block.scores(queries, keys, bias), fragment.zeros(variant.width)
    maxima, totals = exponentiate_whole_rows(p)
    mma.add_product(variant.dtype, acc_o, fragment.rounded(p, variant.dtype), values, block.lane)
    fragment.scale_rows(acc_o, [normaliser(total) for total in totals])
    problem = call.problem
    block.write(Operand(call.out, problem.out, problem.q_len, problem.value_dim), place, acc_o)
    for query, maximum, total in zip(place.queries, maxima, totals, strict=True):
        write_statistics(block.scoring, query, maximum, total, (block.thread & 3) == 0)
