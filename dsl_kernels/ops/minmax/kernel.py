"""Both gradients of minimum or maximum, in one pass.

Gradients move as bits, so a NaN that passes through keeps its payload, as it does in stock.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import cutlass
from cutlass import BFloat16, Float16, Float32, Float64, Uint16, Uint32, Uint64

from dsl_kernels.ops.device.bits import choose, high_word, join
from dsl_kernels.ops.device.elementwise import build_elementwise
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.policy.spec import Spec

Bits: TypeAlias = Uint16 | Uint32 | Uint64

_TYPES = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32, "float64": Float64}


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    gradients = Gradients(_TYPES[spec.dtype], largest=spec.op == "maximum_backward")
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
        pairs = map(self.of_element, self.unpack(grad), self.unpack(a), self.unpack(b))
        return [self.pack(elements) for elements in zip(*pairs, strict=True)]

    def of_element(self, grad: Bits, a_bits: Bits, b_bits: Bits) -> tuple[Bits, Bits]:
        """Every comparison with a NaN is false, so there neither input loses and none ties."""
        a, b = self.value(a_bits), self.value(b_bits)
        half = self.dtype(self.value(grad) * 0.5).bitcast(type(grad))
        share, nothing = choose(a == b, half, grad), type(grad)(0)
        a_loses, b_loses = (a < b, a > b) if self.largest else (a > b, a < b)
        return choose(a_loses, nothing, share), choose(b_loses, nothing, share)

    def value(self, bits: Bits) -> Float32 | Float64:
        value = bits.bitcast(self.dtype)
        return Float32(value) if self.dtype.width == 16 else value

    def unpack(self, words: Words) -> list[Bits]:
        if self.dtype.width == 16:
            return [Uint16(word >> Uint32(shift)) for word in words for shift in (0, 16)]
        if self.dtype.width == 64:
            return list(map(join, words[1::2], words[::2]))
        return words

    def pack(self, elements: tuple[Bits, ...]) -> Words:
        if self.dtype.width == 16:
            pairs = zip(elements[::2], elements[1::2], strict=True)
            return [Uint32(low) | Uint32(high) << Uint32(16) for low, high in pairs]
        if self.dtype.width == 64:
            return [word for bits in elements for word in (Uint32(bits), high_word(bits))]
        return list(elements)
