"""One channel's arithmetic. A *window* is `width` consecutive tokens, oldest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, read
from dsl_kernels.ops.gated.kernel import Gated
from dsl_kernels.policy.causal_conv1d.arguments import MOST_WIDTH, Parameters

Ids = Sequence[Uint32]
"""The `seq_idx` of a window. Without packing they are constants, and their tests compile away."""


class Filter(NamedTuple):
    """A channel's parameters, or the sums that become their gradients."""

    weights: Values
    bias: Float32

    def applied(self, x: Values, ids: Ids) -> Float32:
        """z of the window's last token."""
        return _dot(self.bias, self.weights, x, ids, ids[-1])

    def transposed(self, g: Values, ids: Ids) -> Float32:
        """dx of the window's first token."""
        return _dot(Float32(0), self.weights[::-1], g, ids, ids[0])

    def plus(self, g: Float32, x: Values, ids: Ids) -> "Filter":
        """These sums, with the terms of the window's last token added."""
        terms = zip(self.weights, x, ids, strict=True)
        weights = [_dot(total, [g], [each], [id], ids[-1]) for total, each, id in terms]
        return Filter(weights, self.bias + g)


@dataclass(frozen=True)
class Convolution:
    """What every kernel fixes when it is compiled."""

    dtype: Dtype
    weight_dtype: Dtype
    width: int
    silu: bool
    arch: str

    @property
    def history(self) -> int:
        """The earlier tokens that a token sees."""
        return self.width - 1

    def activate(self, z: Float32) -> tuple[Float32, Float32]:
        """The activation and its derivative."""
        return Gated(self.dtype, "silu").activate(z) if self.silu else (z, Float32(1))

    def no_sums(self) -> Filter:
        return Filter([Float32(0)] * self.width, Float32(0))

    def weights_of(self, parameters: Parameters, channel: Int32) -> Row:
        offset = Int64(channel) * self.width
        return Row.at(self.weight_dtype, MOST_WIDTH, parameters.weight, offset, Int32(self.width))

    @cute.jit
    def bias_of(self, parameters: Parameters, channel: Int32) -> Float32:
        bias = Float32(0)
        if parameters.bias != 0:
            bias = read(parameters.bias, channel, self.weight_dtype)
        return bias


def _dot(total: Float32, first: Values, second: Values, ids: Ids, own: Uint32) -> Float32:
    """A term is skipped and not multiplied by 0, so no infinity reaches another sequence."""
    for a, b, id in zip(first, second, ids, strict=True):
        total = choose(id == own, cute.math.fma(a, b, total), total)
    return total
