"""The launches of both passes, for either layout."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from dsl_kernels.ops.causal_conv1d.kernels.filters import Convolution
from dsl_kernels.ops.device.bits import tile_count
from dsl_kernels.ops.device.launch import can_start_early
from dsl_kernels.ops.device.rows.columns import ColumnSums
from dsl_kernels.policy.causal_conv1d.arguments import THREADS, BackwardCall, Call, Operand


def thread_number() -> Int32:
    return cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]


def offset_of(operand: Operand, batch: Int32, channel: Int32) -> Int64:
    """The offset of a channel's first token, in elements."""
    return Int64(batch) * operand.batch_stride + Int64(channel) * operand.channel_stride


def launch(kernel: Any, threads: Int32, arch: str, stream: CUstream, **options: Any) -> None:
    grid, early = tile_count(threads, THREADS), can_start_early(arch)
    kernel.launch(grid=grid, block=THREADS, stream=stream, use_pdl=early, **options)


@dataclass(frozen=True)
class Passes(Convolution):
    """A layout adds the kernels `forward` and `backward`."""

    packed: bool

    def options(self, inputs: int) -> dict[str, Any]:
        """The launch options of a kernel that reads this many tensors like x."""
        return {}

    @cute.jit
    def launch_forward(self: Any, call: Call, stream: CUstream) -> None:
        launch(self.forward(call), call.plan.threads, self.arch, stream, **self.options(1))

    @cute.jit
    def launch_backward(self: Any, call: Call, back: BackwardCall, stream: CUstream) -> None:
        plan, parts, gradients = call.plan, back.parts, back.gradients
        launch(self.backward(call, back), plan.threads, self.arch, stream, **self.options(2))
        sums, rows = ColumnSums(self.weight_dtype, self.arch), plan.batch * plan.spans
        weights = plan.channels * self.width
        sums.launch(parts.weight, gradients.weight, Int64(0), rows, weights, stream)
        sums.launch(parts.bias, gradients.bias, Int64(0), rows, plan.channels, stream)
