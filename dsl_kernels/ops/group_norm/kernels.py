"""Group norm of contiguous images. It is layer norm of each group, with parameters by channel.

    x̂ = (x - mean) * rstd       y = x̂ * w + b
    g = dy * w                  dx = (g - mean(g) - x̂ * mean(g * x̂)) * rstd

The backward first sums dy * x̂ and dy over each channel of each image. Weighting those sums by w
gives the two means in dx. Adding them up over the images gives the gradients of w and b.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder, unsigned_placeholder
from dsl_kernels.ops.device.rows.columns import ColumnSums
from dsl_kernels.ops.device.rows.staging import Staged
from dsl_kernels.ops.device.rows.statistics import Sums, dot, pairwise
from dsl_kernels.ops.device.rows.team import Team, Teams
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, read, width_of, write
from dsl_kernels.ops.device.walk import divide
from dsl_kernels.policy.rows.arguments import Channels, RowPlan
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.strided import Divisor


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    dtype, plan, stream = FLOATS[spec.dtype], placeholder(RowPlan), cute.runtime.make_fake_stream()
    channels = placeholder(Channels, pixels=unsigned_placeholder(Divisor.of(1)))
    if spec.op == "group_norm":
        name_kernel(Forward.kernel, spec.op, spec.dtype)
        return Forward(dtype, spec.arch), (*[Int64(0)] * 6, Float32(0), channels, plan, stream)
    name_kernel(Backward.sum_channels, spec.op, "channels", spec.dtype)
    name_kernel(Backward.kernel, spec.op, spec.dtype)
    name_kernel(ColumnSums.kernel, spec.op, "columns", spec.dtype)
    return Backward(dtype, spec.arch), (*[Int64(0)] * 9, channels, plan, plan, stream)


@dataclass(frozen=True)
class Parameter:
    """A weight or a bias, as one group sees it."""

    dtype: Dtype
    address: Int64
    default: float
    """The value to use if the parameter is absent, which an address of 0 signals."""
    channels: Channels
    first: Int32

    @classmethod
    def of(
        cls, dtype: Dtype, address: Int64, default: float, channels: Channels, row: Int32
    ) -> "Parameter":
        first = Int32(Uint32(row) % Uint32(channels.groups)) * channels.per_group
        return cls(dtype, address, default, channels, first)

    @cute.jit
    def of_channel(self, channel: Int32) -> Float32:
        value = Float32(self.default)
        if self.address != 0:
            value = read(self.address, self.first + channel, self.dtype)
        return value

    @cute.jit
    def of_vector(self, column: Int32) -> Values:
        width, channel = width_of(self.dtype), self._channel_of(column)
        values = [self.of_channel(channel)] * width
        if column + width > (channel + 1) * Int32(self.channels.pixels.value):
            values = [self.of_channel(self._channel_of(column + j)) for j in range(width)]
        return values

    def _channel_of(self, column: Int32) -> Int32:
        channel = Int32(divide(Uint32(column), self.channels.pixels))
        return cutlass.min(channel, self.channels.per_group - 1)


@dataclass(frozen=True)
class Forward:
    dtype: Dtype
    arch: str

    @cute.jit
    def __call__(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        y: Int64,
        means: Int64,
        rstds: Int64,
        eps: Float32,
        channels: Channels,
        plan: RowPlan,
        stream: CUstream,
    ) -> None:
        kernel = self.kernel(x, weight, bias, y, means, rstds, eps, channels, plan)
        Teams(self.arch).launch(kernel, plan, stream)

    @cute.kernel
    def kernel(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        y: Int64,
        means: Int64,
        rstds: Int64,
        eps: Float32,
        channels: Channels,
        plan: RowPlan,
    ) -> None:
        team = Teams(self.arch).join(plan)
        source = Row.at(self.dtype, width_of(self.dtype), x, team.dense_offset, plan.n)
        staged = Staged.of(team, [source])
        moments = team.reduce(staged.moments())
        mean, rstd = moments.mean, moments.rstd(eps)
        if team.is_leader:
            write(means, team.row, mean, self.dtype)
            write(rstds, team.row, rstd, self.dtype)

        out = source.beside(self.dtype, y, team.dense_offset)
        weights = Parameter.of(self.dtype, weight, 1.0, channels, team.row)
        biases = Parameter.of(self.dtype, bias, 0.0, channels, team.row)
        for back in cutlass.range(staged.share.count, unroll=1):
            i = staged.share.count - 1 - back
            column = staged.share.column(i)
            parameters = weights.of_vector(column), biases.of_vector(column)
            out.store(column, normalise(staged.fetch_again(i)[0], mean, rstd, *parameters))


def normalise(x: Values, mean: Float32, rstd: Float32, weights: Values, biases: Values) -> Values:
    return [(each - mean) * rstd * w + b for each, w, b in zip(x, weights, biases, strict=True)]


class Inputs(NamedTuple):
    dy: Int64
    x: Int64
    means: Int64
    rstds: Int64


@dataclass(frozen=True)
class Backward:
    dtype: Dtype
    arch: str

    @cute.jit
    def __call__(
        self,
        dy: Int64,
        x: Int64,
        means: Int64,
        rstds: Int64,
        weight: Int64,
        dx: Int64,
        dweight: Int64,
        dbias: Int64,
        sums: Int64,
        channels: Channels,
        by_channel: RowPlan,
        by_group: RowPlan,
        stream: CUstream,
    ) -> None:
        """`sums` is scratch memory of shape `(2, images, channels)`."""
        inputs, count = Inputs(dy, x, means, rstds), channels.groups * channels.per_group
        Teams(self.arch).launch(
            self.sum_channels(inputs, sums, channels, by_channel), by_channel, stream
        )
        if dx != 0:
            kernel = self.kernel(inputs, weight, sums, dx, channels, by_group)
            Teams(self.arch, reduces=False).launch(kernel, by_group, stream)
        columns = ColumnSums(self.dtype, self.arch)
        columns.launch(sums, dweight, dbias, by_channel.rows // count, count, stream)

    @cute.kernel
    def sum_channels(self, inputs: Inputs, sums: Int64, channels: Channels, plan: RowPlan) -> None:
        team = Teams(self.arch).join(plan)
        staged = self.stage(team, inputs, is_aligned=True)
        mean, rstd = self.statistics(inputs, Int32(Uint32(team.row) // Uint32(channels.per_group)))
        found = Sums(Float32(0), Float32(0))
        for i in cutlass.range(staged.share.count, unroll=1):
            found = self.add(found, mean, *staged.fetch(i))
        found = team.reduce(found)
        if team.is_leader:
            write(sums, team.row, found.first * rstd)
            write(sums, Int64(plan.rows) + team.row, found.second)

    @cute.kernel
    def kernel(
        self,
        inputs: Inputs,
        weight: Int64,
        sums: Int64,
        dx: Int64,
        channels: Channels,
        plan: RowPlan,
    ) -> None:
        team = Teams(self.arch, reduces=False).join(plan)
        weights = Parameter.of(self.dtype, weight, 1.0, channels, team.row)
        mean, rstd = self.statistics(inputs, team.row)
        slope, shift = Float32(0), Float32(0)
        for channel in cutlass.range(team.lane, channels.per_group, team.lanes, unroll=1):
            place, w = Int64(team.row) * channels.per_group + channel, weights.of_channel(channel)
            slope += w * read(sums, place)
            shift += w * read(sums, Int64(plan.rows) * channels.per_group + place)
        slope, shift = team.reduce_in_block(Sums(slope, shift))
        means = Sums(slope / Float32(plan.n), shift / Float32(plan.n))

        staged = self.stage(team, inputs, is_aligned=False)
        out = staged.rows[0].beside(self.dtype, dx, team.dense_offset)
        for i in cutlass.range(staged.share.count, unroll=1):
            column = staged.share.column(i)
            w_vector = weights.of_vector(column)
            out.store(column, self.formula(w_vector, mean, rstd, means, *staged.fetch(i)))

    def stage(self, team: Team, inputs: Inputs, *, is_aligned: bool) -> Staged:
        dy = Row.at(self.dtype, width_of(self.dtype), inputs.dy, team.dense_offset, team.plan.n)
        dy = dy.aligned(team.plan) if is_aligned else dy
        return Staged.of(team, [dy, dy.beside(self.dtype, inputs.x, team.dense_offset)])

    def statistics(self, inputs: Inputs, group: Int32) -> Values:
        return [read(each, group, self.dtype) for each in (inputs.means, inputs.rstds)]

    def add(self, found: Sums, mean: Float32, dy: Values, x: Values) -> Sums:
        return Sums(found.first + dot(dy, [each - mean for each in x]), found.second + pairwise(dy))

    def formula(
        self, weights: Values, mean: Float32, rstd: Float32, means: Sums, dy: Values, x: Values
    ) -> Values:
        return [
            (g * w - means.second - (each - mean) * (rstd * means.first)) * rstd
            for g, each, w in zip(dy, x, weights, strict=True)
        ]
