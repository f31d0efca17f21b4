"""A window's gradients. P is computed anew, so neither the output nor its statistics are read.

    dP = dO @ V.T      dS = P * (dP - rowsum(P * dP))
    dQ = scale * dS @ K      dK = scale * dS.T @ Q      dV = P.T @ dO

For dK and dV, the warps exchange P and dS through shared memory, and each takes 16 keys.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Uint32, cute

from dsl_kernels.ops.attention.kernels.backward.mask_gradient import MaskGradientWriter
from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.forward.softmax import (
    exponentiate_whole_rows,
    normaliser,
    row_sums,
)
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
from dsl_kernels.policy.attention.arguments import WINDOW
from dsl_kernels.policy.attention.backward_arguments import BACKWARD_WINDOW_BLOCKS, BackwardCall


def _operand_bytes(variant: Variant) -> int:
    return STAGES * 4 * tile_bytes(variant.width)


@dataclass(frozen=True)
class WindowBackward:
    variant: Variant

    @cute.jit
    def launch(self, call: BackwardCall, stream: CUstream) -> None:
        self.kernel(call).launch(
            grid=call.plan.blocks,
            block=THREADS,
            smem=_operand_bytes(self.variant) + 2 * tile_bytes(WINDOW),
            min_blocks_per_mp=BACKWARD_WINDOW_BLOCKS[self.variant.width],
            preferred_smem_carveout=CARVEOUT,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: BackwardCall) -> None:
        block, problem = Block.of(Scoring(self.variant, call)), call.problem
        strides = call.gradient_strides.out
        grad_out = Operand(call.grad_out, strides, problem.q_len, problem.value_dim)
        gradients = Gradients(block, fragment.zeros(WINDOW))
        await_previous_kernel()
        block.for_each_window([*operands_of(call), grad_out], gradients.compute)


@dataclass(frozen=True)
class Gradients:
    block: Block
    ds_total: cute.Tensor
    """The sum of dS over the windows that have not yet been added to the mask's gradient."""

    def compute(self, place: Place, tiles: list[mma.Tile], bias: cute.Tensor) -> None:
        (queries, keys, values, grad_out), block = tiles, self.block
        variant, call = block.scoring.variant, block.scoring.call
        p, ds = block.scores(queries, keys, bias), block.own_rows_times_transpose(grad_out, values)
        fragment.scale_rows(p, [normaliser(total) for total in exponentiate_whole_rows(p)[1]])
        deltas = row_sums([p[i] * ds[i] for i in range(cute.size(p))])
        for position in range(cute.size(p)):
            ds[position] = p[position] * (ds[position] - deltas[fragment.row_of(position)])

        all_p = mma.Tile(block.shared + _operand_bytes(variant), WINDOW)
        all_ds, own_ds = all_p.from_row(WINDOW), fragment.rounded(ds, variant.dtype)
        all_p.from_row(block.first_row).store(block.lane, fragment.rounded(p, variant.dtype))
        all_ds.from_row(block.first_row).store(block.lane, own_ds)
        if variant.rung.mask_gradient:
            self._add_to_mask_gradient(place, ds)

        query, key, value = operands_of(call)
        strides, wanted = call.gradient_strides, variant.rung.gradients
        if "q" in wanted:
            into = query._replace(address=call.grad_query, strides=strides.query)
            self._write_product(into, place, own_ds, keys, call.scale)
        cute.arch.sync_threads()
        if "k" in wanted:
            into = key._replace(address=call.grad_key, strides=strides.key)
            self._write_product(into, place, self._own_keys(all_ds), queries, call.scale)
        if "v" in wanted:
            into = value._replace(address=call.grad_value, strides=strides.value)
            self._write_product(into, place, self._own_keys(all_p), grad_out, 1.0)

    def _own_keys(self, tile: mma.Tile) -> list[Uint32]:
        return mma.load_left_transposed(tile, self.block.lane, self.block.first_row, WINDOW)

    def _write_product(
        self,
        into: Operand,
        place: Place,
        left: list[Uint32],
        right: mma.Tile,
        factor: cutlass.Float32,
    ) -> None:
        variant = self.block.scoring.variant
        result = fragment.zeros(variant.width)
        mma.add_product(variant.dtype, result, left, right, self.block.lane)
        fragment.scale_rows(result, [factor] * 2)
        self.block.write(into, place, result)

    @cute.jit
    def _add_to_mask_gradient(self, place: Place, ds: cute.Tensor) -> None:
        """If the windows share a mask, a block sums dS over them before its atomic additions."""
        scoring, total = self.block.scoring, self.ds_total
        if cutlass.const_expr(scoring.variant.rung.mask_gradient == "full"):
            MaskGradientWriter(scoring, place).write_each(ds)
        else:
            total.store(total.load() + ds.load())
            is_last = place.query.batch + self.block.step >= scoring.call.problem.batch
            if is_last | (scoring.call.mask_gradient.strides.batch != 0):
                MaskGradientWriter(scoring, place).write_each(total)
                total.fill(0.0)
