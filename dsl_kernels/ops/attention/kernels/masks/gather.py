"""Copies an additive mask whose keys are strided, such as T5's bias, to make them contiguous."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.masks.dense import DenseMask
from dsl_kernels.ops.device import elements
from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.launch import follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, global_pointer, store_vector
from dsl_kernels.policy.attention.arguments import RUN

_THREADS = 256


@dataclass(frozen=True)
class GatherMask:
    """A thread copies one run of keys. Neighbouring threads take neighbouring source elements."""

    kind: type[DenseMask]
    variant: Variant

    @cute.jit
    def launch(self, call: Any, stream: CUstream) -> None:
        blocks = tile_count(_runs(call), _THREADS)
        self.kernel(call).launch(grid=blocks, block=_THREADS, stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, call: Any) -> None:
        number = cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0]
        follow_previous_kernel()
        if number < _runs(call):
            self.copy_run(call, number)

    def copy_run(self, call: Any, number: Int32) -> None:
        """Copies one run of keys. Positions past the end repeat the last key."""
        gather, storage = call.mask.gather, self.kind(self.variant, call).storage
        sizes = gather.inner.size, tile_count(call.problem.kv_len, RUN), gather.middle.size
        inner, run, middle, outer = split_index(number, *sizes)
        source = global_pointer(storage, gather.source)
        copy = global_pointer(storage, call.mask.address) + run * RUN
        for axis, index in (gather.inner, inner), (gather.middle, middle), (gather.outer, outer):
            source += Int64(index) * axis.source_stride
            copy += Int64(index) * axis.copy_stride

        keys = [cutlass.min(run * RUN + i, call.problem.kv_len - 1) for i in range(RUN)]
        read = [
            storage(as_array(source + Int64(Uint32(key)) * gather.key_stride)[0]) for key in keys
        ]
        words = elements.pack(read, storage.width)
        for i in range(0, len(words), 4):
            store_vector(global_pointer(Uint32, copy.toint()) + i, words[i : i + 4])


def _runs(call: Any) -> Int32:
    gather = call.mask.gather
    rows = gather.inner.size * gather.middle.size * gather.outer.size
    return rows * tile_count(call.problem.kv_len, RUN)
