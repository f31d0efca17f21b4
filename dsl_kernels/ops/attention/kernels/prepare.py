"""The kernel that runs before the main one, to classify the mask's tiles and zero the counters."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.masks.base import PREPARE_THREADS
from dsl_kernels.ops.attention.kernels.scores import Scoring
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import global_pointer, store_vector
from dsl_kernels.policy.attention.arguments import COUNTER_BYTES


@dataclass(frozen=True)
class Prepare:
    variant: Variant

    @cute.jit
    def launch(self, call: Any, stream: CUstream) -> None:
        mask = Scoring(self.variant, call).mask
        blocks = mask.prepare_blocks()
        self.kernel(call).launch(grid=blocks, block=PREPARE_THREADS, stream=stream, use_pdl=True)
        mask.launch_after_prepare(stream)

    @cute.kernel
    def kernel(self, call: Any) -> None:
        block, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        follow_previous_kernel()
        if (block == 0) & (thread == 0):
            store_vector(global_pointer(Int32, call.scratch), [Int32(0)] * (COUNTER_BYTES // 4))
        Scoring(self.variant, call).mask.prepare(block, thread)
