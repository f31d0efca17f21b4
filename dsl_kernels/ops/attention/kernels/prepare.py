"""The launch before the main one: it sorts the mask's tiles and zeroes the work counter."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.masks.base import PREPARE_THREADS
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer


@dataclass(frozen=True)
class Prepare:
    variant: Variant

    @cute.jit
    def launch(self, call: Any, stream: CUstream) -> None:
        blocks = Scoring(self.variant, call).mask.prepare_blocks()
        self.kernel(call).launch(grid=blocks, block=PREPARE_THREADS, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Any) -> None:
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        await_previous_kernel()
        release_next_kernel()
        counter = as_array(global_pointer(Int32, call.scratch))
        if (block == 0) & (thread == 0):
            counter[0] = 0
        Scoring(self.variant, call).mask.prepare(block, thread)
