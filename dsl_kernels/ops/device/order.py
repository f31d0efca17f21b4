"""The total order in which top-k, sorting and the order statistics put elements.

A *key* is an unsigned integer that is smaller for an element that comes earlier, so code that works
on keys serves every dtype and both directions. All NaNs share one key, and NaN counts as the
greatest element.
"""

from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Boolean, Int32, Uint16, Uint32, Uint64

from dsl_kernels.ops.device.bits import choose

Key: TypeAlias = Uint32 | Uint64
"""A key, or the bits of an element. Those of a 16-bit element are zero-extended."""

_WIDTHS = {"float32": 32, "bfloat16": 16, "float16": 16, "int32": 32, "int64": 64}
_INFINITIES = {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}


@dataclass(frozen=True)
class Order:
    """Maps elements to keys and back. +0 counts as greater than -0."""

    dtype: str
    largest: bool = False
    """Whether the largest element comes first."""

    @property
    def width(self) -> int:
        return _WIDTHS[self.dtype]

    @property
    def is_float(self) -> bool:
        return self.dtype in _INFINITIES

    @property
    def storage(self) -> type[Uint16] | type[Key]:
        return Uint16 if self.width == 16 else self.key_type

    @property
    def key_type(self) -> type[Key]:
        return Uint64 if self.width == 64 else Uint32

    @property
    def infinity(self) -> int:
        return _INFINITIES[self.dtype]

    @property
    def last_key(self) -> int:
        return (1 << self.width) - 1

    @property
    def nan_key(self) -> int:
        """The key of every NaN. It is never `last_key`, which top-k reserves for padding."""
        return 0 if self.largest else self.last_key - 1

    def key(self, bits: Key) -> Key:
        if not self.is_float:
            return self.number_key(bits)
        return choose(self._is_nan(bits), Uint32(self.nan_key), self.number_key(bits))

    def number_key(self, bits: Key) -> Key:
        """The key of an element that is known not to be NaN."""
        key = self._flip_negative(bits)
        return key ^ self.key_type(self._flip_all)

    def bits(self, key: Key) -> Key:
        """The element that has this key. For NaN's key, that is some NaN."""
        return self._flip_negative(key ^ self.key_type(self._flip_all))

    def directed_key(self, bits: Key, is_reversed: Int32) -> Key:
        """Like `key`, with the direction chosen at run time. `bits` may have any integer width."""
        flip = choose(is_reversed != 0, self.key_type(self.last_key), 0)
        return self.key(self.key_type(bits)) ^ flip

    def is_nan(self, key: Key) -> Boolean:
        return key == Uint32(self.nan_key) if self.is_float else Boolean(False)

    @property
    def _flip_all(self) -> int:
        """The XOR mask that turns a signed integer into an unsigned key for this direction."""
        sign = 1 << (self.width - 1)
        return sign - 1 if self.largest else sign

    def _is_nan(self, bits: Uint32) -> Boolean:
        return bits << Uint32(33 - self.width) > Uint32(self.infinity << (33 - self.width))

    def _negative_mask(self, bits: Uint32) -> Uint32:
        return Uint32(Int32(bits << Uint32(32 - self.width)) >> 31)

    def _flip_negative(self, bits: Key) -> Key:
        """Makes a float's bits compare as a signed integer does. It is its own inverse."""
        if not self.is_float:
            return bits
        return bits ^ (self._negative_mask(bits) & Uint32((1 << (self.width - 1)) - 1))


@dataclass(frozen=True)
class SortOrder(Order):
    """Ascending, with one key for both zeros. `bits` and `is_nan` do not apply to these keys.

    The low bits of a key are zero where the element's are. A radix sort can therefore skip the low
    half of float32 values that were converted from bfloat16.
    """

    def key(self, bits: Key) -> Key:
        if not self.is_float:
            return self.number_key(bits)
        number_key = self.number_key(bits) - self._negative_mask(bits)
        return choose(self._is_nan(bits), Uint32(0xFFFF << (self.width - 16)), number_key)
