"""One token of each sequence. A thread shifts it into one channel's state, and applies the filter.

The arithmetic is that of the other kernels, so steps give the same bits as one pass.
"""

from dataclasses import dataclass

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.causal_conv1d.kernels.filters import Convolution, Filter
from dsl_kernels.ops.causal_conv1d.kernels.loading import load_together
from dsl_kernels.ops.causal_conv1d.kernels.passes import launch, offset_of, thread_number
from dsl_kernels.ops.device.bits import split_index
from dsl_kernels.ops.device.launch import can_start_early, follow_previous_kernel
from dsl_kernels.ops.device.rows.vectors import Row, read, to_values, write
from dsl_kernels.policy.causal_conv1d.arguments import MOST_WIDTH, Update


@dataclass(frozen=True)
class Updater(Convolution):
    kept: int

    @cute.jit
    def __call__(self, call: Update, stream: CUstream) -> None:
        launch(self.kernel(call), call.batch * call.channels, self.arch, stream)

    @cute.kernel
    def kernel(self, call: Update) -> None:
        number = thread_number()
        channel, batch = split_index(number, call.channels)
        follow_previous_kernel(can_start_early(self.arch))
        if batch < call.batch:
            self.step(call, number, batch, channel)

    def step(self, call: Update, number: Int32, batch: Int32, channel: Int32) -> None:
        offset, start = Int64(number) * self.kept, Int32(0)
        state = Row.at(self.dtype, MOST_WIDTH, call.state, offset, Int32(self.kept))
        latest = read(call.x.address, offset_of(call.x, batch, channel), self.dtype)
        weights = self.weights_of(call.parameters, channel)
        held, weights = load_together([(state, start), (weights, start)])
        bias = self.bias_of(call.parameters, channel)

        x = [*to_values(held, self.dtype)[: self.kept], latest]
        own = Filter(to_values(weights, self.weight_dtype)[: self.width], bias)
        value, _ = self.activate(own.applied(x[-self.width :], [Uint32(0)] * self.width))
        write(call.out, number, value, self.dtype)
        state.store(start, x[1:] + [Float32(0)] * (MOST_WIDTH - self.kept))
