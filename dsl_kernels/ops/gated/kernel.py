"""`act(gate) * up`, and both of its gradients, each in one pass and with one rounding.

    out = act(gate) * up      d_gate = grad * up * act'(gate)      d_up = grad * act(gate)

The backward computes `act(gate)` again, so the forward keeps nothing but its inputs.
"""

import math
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.elementwise import build_elementwise
from dsl_kernels.ops.device.rows.vectors import to_values, to_words
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.policy.spec import Spec

LOG2_E = math.log2(math.e)
TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    gated = Gated(FLOATS[spec.dtype], str(dict(spec.rung)["activation"]))
    is_backward = spec.op.endswith("backward")
    return build_elementwise(
        gated.backward if is_backward else gated.forward,
        name=("GatedBackward" if is_backward else "Gated", gated.activation, spec.dtype),
        item_size=gated.dtype.width // 8,
        inputs=3 if is_backward else 2,
        outputs=2 if is_backward else 1,
        arch=spec.arch,
    )


@dataclass(frozen=True)
class Gated:
    dtype: type[cutlass.Numeric]
    activation: str

    def forward(self, *inputs: Words) -> list[Words]:
        out = [self.activate(gate)[0] * up for gate, up in self.elements(inputs)]
        return [to_words(out, self.dtype)]

    def backward(self, *inputs: Words) -> list[Words]:
        d_gate, d_up = [], []
        for grad, gate, up in self.elements(inputs):
            value, slope = self.activate(gate)
            d_gate.append(grad * up * slope)
            d_up.append(grad * value)
        return [to_words(d_gate, self.dtype), to_words(d_up, self.dtype)]

    def elements(self, inputs: tuple[Words, ...]) -> list[tuple[Float32, ...]]:
        return list(zip(*(to_values(words, self.dtype) for words in inputs), strict=True))

    def activate(self, x: Float32) -> tuple[Float32, Float32]:
        """The activation and its derivative. The compiler drops whichever goes unused."""
        if self.activation == "gelu":
            cdf = 0.5 * (1.0 + cute.math.erf(x * math.sqrt(0.5)))
            density = self.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
            return x * cdf, cdf + x * density
        if self.activation == "silu":
            return self.times_sigmoid(x, x, Float32(1))
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision where u is negative.
        linear, cubic = 2 * TANH_SCALE, 2 * TANH_SCALE * TANH_CUBIC
        square = x * x
        return self.times_sigmoid(x, x * (linear + cubic * square), linear + 3 * cubic * square)

    def times_sigmoid(self, x: Float32, u: Float32, du: Float32) -> tuple[Float32, Float32]:
        """`x * sigmoid(u)` and its derivative, where `du` is the derivative of `u`."""
        odds = self.exp(-u)
        if self.dtype is Float32:
            sigmoid, value = 1.0 / (1.0 + odds), x / (1.0 + odds)
            # This is 1 - sigmoid, in whichever form avoids cancellation.
            complement = choose(u > 0.0, odds * sigmoid, 1.0 - sigmoid)
        else:
            sigmoid = cute.arch.rcp_approx(1.0 + odds)
            value, complement = x * sigmoid, 1.0 - sigmoid
        return value, sigmoid + value * complement * du

    def exp(self, x: Float32) -> Float32:
        """16-bit dtypes use the fast approximation, whose error is far below their rounding."""
        if self.dtype is Float32:
            return cute.math.exp(x)
        return cute.math.exp2(x * LOG2_E, fastmath=True)
