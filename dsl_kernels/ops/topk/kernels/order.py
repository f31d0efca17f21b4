"""What top-k adds to the order of keys: comparisons of many elements at once."""

from dataclasses import dataclass
from functools import reduce

import cutlass
from cutlass import Boolean, Float32, Int32, Uint16, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.elements import unpack
from dsl_kernels.ops.device.order import Order

# The PTX type of a 32-bit word of elements.
_WORD_TYPES = {"float32": "f32", "bfloat16": "bf16x2", "float16": "f16x2"}


@dataclass(frozen=True)
class WordOrder(Order):
    """Works on 32-bit *words* of packed floats. A *better* element is one that comes earlier."""

    @property
    def per_word(self) -> int:
        return 32 // self.width

    @property
    def per_vector(self) -> int:
        """Elements in a 16-byte load."""
        return 128 // self.width

    @property
    def no_bound(self) -> Uint64:
        """A bound, packed like an entry, that every real element passes and no padding does."""
        return Uint64((((1 << self.width) - 1) << 32) - 1)

    @property
    def worst_word(self) -> int:
        """A word filled with the infinity that is worse than every other number."""
        bits = self.infinity | self.largest << (self.width - 1)
        return bits if self.width == 32 else bits << 16 | bits

    @property
    def padding_word(self) -> int:
        """A word filled with the worst element: -inf if `largest`, and otherwise NaN."""
        return self.worst_word if self.largest else 0xFFFFFFFF

    def element(self, words: list[Uint32], index: Int32) -> Uint32:
        """The bits of one element of a vector, chosen at run time."""
        step = self.per_word
        while len(words) > 1:
            odd = (index & step) != 0
            words = [choose(odd, b, a) for a, b in zip(words[::2], words[1::2], strict=True)]
            step *= 2
        if self.width == 32:
            return words[0]
        return words[0] >> Uint32((index & 1) * 16) & Uint32(0xFFFF)

    def elements(self, words: list[Uint32]) -> list[Uint32]:
        """The bits of every element."""
        return [Uint32(bits) for bits in unpack(words, self.width)]

    def best_key(self, words: list[Uint32]) -> Uint32:
        """The key of the best element."""
        if self.largest:
            # The canonical NaN that `max.NaN` returns has the key 0, so no NaN test is needed.
            return self.number_key(self._reduce("max.NaN", words))
        return self.key(self._reduce("min", words))

    def best_number_key(self, words: list[Uint32]) -> Uint32:
        """The key of the best element that is not NaN, or else of the worst infinity."""
        words = [Uint32(self.worst_word), *words]
        return self.number_key(self._reduce("max" if self.largest else "min", words))

    def contenders(self, words: list[Uint32], bound: Uint32) -> Uint32:
        """Returns a mask of the elements whose keys may be `bound` or better.

        NaNs are left out when they rank worst, which is when selecting the smallest elements.
        Comparing floats is cheaper than making keys, and errs only by letting extra elements
        through: the zero of the other sign, and an infinity when the bound is NaN.
        """
        limit = self._as_float(self.bits(cutlass.max(bound, Uint32(self._infinity_keys[0]))))
        test = "geu" if self.largest else "le"
        mask = Uint32(0)
        for i, bits in enumerate(self.elements(words)):
            mask = cute.arch.inline_ptx(
                f"{{ .reg .pred passes; setp.{test}.f32 passes, {{$r1}}, {{$r2}};"
                f"mov.b32 {{$w0}}, {{$r0}}; @passes or.b32 {{$w0}}, {{$w0}}, {1 << i}; }}",
                write_only_types=[Uint32],
                read_only_args=[mask, self._as_float(bits), limit],
            )
        return mask

    def may_need_nans(self, bound: Uint32) -> Boolean:
        """Whether the NaNs that `contenders` leaves out may belong among the results."""
        return Boolean(False) if self.largest else bound >= Uint32(self._infinity_keys[1])

    @property
    def _infinity_keys(self) -> tuple[int, int]:
        """The keys of the best and the worst infinity, which are the same in both directions."""
        best = (1 << (self.width - 1)) - 1 - self.infinity
        return best, (1 << self.width) - 1 - best

    def _reduce(self, instruction: str, words: list[Uint32]) -> Uint32:
        """Reduces the words to one element's bits with a PTX `max` or `min`.

        Those instructions order -0 and +0 as our keys do, and take two 16-bit elements at once.
        """

        def combine(a: Uint32, b: Uint32) -> Uint32:
            return cute.arch.inline_ptx(
                "{ .reg .b32 a, b; mov.b32 a, {$r0}; mov.b32 b, {$r1};"
                f"{instruction}.{_WORD_TYPES[self.dtype]} {{$w0}}, a, b; }}",
                write_only_types=[Uint32],
                read_only_args=[a, b],
            )

        chains = [reduce(combine, words[i : i + 8]) for i in range(0, len(words), 8)]
        word = reduce(combine, chains)
        return word if self.width == 32 else combine(word, word << Uint32(16)) >> Uint32(16)

    def _as_float(self, bits: Uint32) -> Float32:
        if self.dtype == "float16":
            return Uint16(bits).bitcast(cute.Float16).to(Float32)
        return (bits << Uint32(32 - self.width)).bitcast(Float32)
