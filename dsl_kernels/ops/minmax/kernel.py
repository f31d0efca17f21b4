"""Both gradients of minimum or maximum, in one pass.

Gradients move as bits, so a NaN that passes through keeps its payload, as it does in stock.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Float64

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import FLOATS, Bits, pack, unpack
from dsl_kernels.ops.device.elementwise import build_elementwise
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    gradients = Gradients(FLOATS[spec.dtype], largest=spec.op == "maximum_backward")
    return build_elementwise(
        gradients,
        name=("MaximumBackward" if gradients.largest else "MinimumBackward", spec.dtype),
        item_size=gradients.dtype.width // 8,
        inputs=3,
        outputs=2,
        arch=spec.arch,
    )


@dataclass(frozen=True)
class Gradients:
    dtype: type[cutlass.Numeric]
    largest: bool

    def __call__(self, grad: Words, a: Words, b: Words) -> list[Words]:
        width = self.dtype.width
        pairs = map(self.of_element, unpack(grad, width), unpack(a, width), unpack(b, width))
        return [pack(elements, width) for elements in zip(*pairs, strict=True)]

    def of_element(self, grad: Bits, a_bits: Bits, b_bits: Bits) -> tuple[Bits, Bits]:
        """Every comparison with a NaN is false, so with a NaN input both get the full gradient."""
        a, b = self.value(a_bits), self.value(b_bits)
        half = self.dtype(self.value(grad) * 0.5).bitcast(type(grad))
        share, nothing = choose(a == b, half, grad), type(grad)(0)
        a_loses, b_loses = (a < b, a > b) if self.largest else (a > b, a < b)
        return choose(a_loses, nothing, share), choose(b_loses, nothing, share)

    def value(self, bits: Bits) -> Float32 | Float64:
        value = bits.bitcast(self.dtype)
        return Float32(value) if self.dtype.width == 16 else value
