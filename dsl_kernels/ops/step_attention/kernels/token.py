"""The norm and the rotation of the new token's heads. For each pair (a, b) of a head's elements:

    a, b = a * w_a / rms, b * w_b / rms
    a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b

A warp takes a head, and each lane takes whole pairs. The elements past the rotated part are paired
with their neighbours. All of it is in float32, and is rounded once.

A load gives raw bits, so that nothing waits for it until they are converted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose, opaque
from dsl_kernels.ops.device.memory import as_array
from dsl_kernels.ops.device.rows.vectors import Dtype, Values, to_values
from dsl_kernels.ops.device.tensor_cores.fragment import ITEM_SIZE
from dsl_kernels.ops.device.walk import Words
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.step_attention.kernels.share import NEW_ROWS, Share
from dsl_kernels.policy.step_attention.arguments import PerSequence, Source

Places = list[Int64]
"""The address of each of a lane's elements, or 0 for one that is absent."""


class Early(NamedTuple):
    """All that a lane can know before the previous kernel has ended."""

    q_weight: Words
    k_weight: Words
    first_head: Places
    cos: Places
    sin: Places


@dataclass(frozen=True)
class Token:
    share: Share

    def anticipate(self) -> Early:
        call, dtype = self.share.call, self.share.variant.dtype
        q_weight, k_weight = (
            _load([_place(start != 0, start, each, dtype) for each in self._columns()], dtype)
            for start in (call.norm.q_weight, call.norm.k_weight)
        )
        later = (
            self._head(self.share.warp),
            *map(self._table, (call.rotation.cos, call.rotation.sin)),
        )
        # The compiler would otherwise compute these after the wait, where they are used.
        return Early(q_weight, k_weight, *([*map(opaque, places)] for places in later))

    @cute.jit
    def prepare(self, early: Early) -> None:
        """Fills the block's `heads`. Each warp loads its next head while it works on one."""
        share, variant, warps = self.share, self.share.variant, self.share.call.plan.warps
        following = _load(early.first_head, variant.dtype)
        cos, sin = _load(early.cos, variant.table), _load(early.sin, variant.table)
        row = share.warp
        while row < self._rows:
            raw = _values(following, variant.dtype)
            if row + warps < self._rows:
                following = _load(self._head(row + warps), variant.dtype)
            done = self._rotated(self._normed(raw, early, row < share.rows), cos, sin)
            self._store(row, _either(row > share.rows, raw, done))
            row += warps

    @property
    def _rows(self) -> Int32:
        return self.share.rows + choose(self.share.has_new_key, Int32(NEW_ROWS), 0)

    def _pairs(self) -> list[Int32]:
        """This lane's pairs. A lane that has none left repeats the head's last."""
        count, lane = self.share.variant.size // 2, self.share.lane
        return [cutlass.min(first + lane, count - 1) for first in range(0, count, WARP)]

    def _columns(self) -> list[Int32]:
        """The two columns of each of this lane's pairs."""
        rotation, columns = self.share.call.rotation, []
        for pair in self._pairs():
            is_apart = (pair < rotation.pairs) & (rotation.interleaved == 0)
            first = choose(is_apart, pair, 2 * pair)
            columns += [first, first + choose(is_apart, rotation.pairs, 1)]
        return columns

    def _table(self, table: PerSequence) -> Places:
        rotation, dtype = self.share.call.rotation, self.share.variant.table
        start = table.address + Int64(self.share.batch) * table.batch_stride * (dtype.width // 8)
        pairs = [pair for pair in self._pairs() for _ in "ab"]
        return [
            _place(pair < rotation.pairs, start, choose(rotation.per_pair != 0, pair, own), dtype)
            for pair, own in zip(pairs, self._columns(), strict=True)
        ]

    def _head(self, row: Int32) -> Places:
        share, call = self.share, self.share.call
        q = self._start_of(call.q, share.first_head + row)
        k, v = (self._start_of(each, share.key_head) for each in (call.k, call.v))
        start = choose(row < share.rows, q, choose(row == share.rows, k, v))
        return [
            _place(row < self._rows, start, each, share.variant.dtype) for each in self._columns()
        ]

    def _start_of(self, source: Source, head: Int32) -> Int64:
        offset = Int64(self.share.batch) * source.batch_stride + Int64(head) * source.head_stride
        return source.address + offset * ITEM_SIZE

    def _normed(self, x: Values, early: Early, is_query: Boolean) -> Values:
        norm, variant, total = self.share.call.norm, self.share.variant, Float32(0)
        for i, (a, b) in enumerate(zip(x[::2], x[1::2], strict=True)):
            total += choose(i * WARP + self.share.lane < variant.size // 2, a * a + b * b, 0)
        for level in range(WARP.bit_length() - 1):
            total += warp.from_partner(total, 1 << level)
        rstd = cute.math.rsqrt(total * (1 / variant.size) + norm.eps, fastmath=True)
        rstd = choose(norm.is_applied != 0, rstd, 1)
        # An absent weight was loaded as zeros.
        has_weight = choose(is_query, norm.q_weight, norm.k_weight) != 0
        offset = choose(has_weight, norm.weight_offset, 1)
        own = _values(_either(is_query, early.q_weight, early.k_weight), variant.dtype)
        return [value * rstd * (weight + offset) for value, weight in zip(x, own, strict=True)]

    def _rotated(self, x: Values, cos_bits: Words, sin_bits: Words) -> Values:
        cos, sin = (_values(bits, self.share.variant.table) for bits in (cos_bits, sin_bits))
        out = []
        for i, pair in enumerate(self._pairs()):
            a, b = 2 * i, 2 * i + 1
            turned = [x[a] * cos[a] - x[b] * sin[a], x[b] * cos[b] + x[a] * sin[b]]
            out += _either(pair < self.share.call.rotation.pairs, turned, [x[a], x[b]])
        return out

    def _store(self, row: Int32, x: Values) -> None:
        dtype = self.share.variant.dtype
        head = as_array(cute.make_ptr(dtype, self.share.heads.at(row, 0), cute.AddressSpace.smem))
        for column, value in zip(self._columns(), x, strict=True):
            head[column] = dtype(value)


def _place(exists: Boolean, start: Int64, index: Int32, dtype: Dtype) -> Int64:
    return choose(exists, start + Int64(Uint32(index * (dtype.width // 8))), 0)


def _load(places: Places, dtype: Dtype) -> Words:
    """Each element's bits, or else 0. It has no branch, so all the loads are in flight at once."""
    load = (
        "{ .reg .pred exists; setp.ne.s64 exists, {$r0}, 0; mov.u32 {$w0}, 0;"
        f"@exists ld.global.u{dtype.width} {{$w0}}, [{{$r0}}]; }}"
    )
    return [
        cute.arch.inline_ptx(load, write_only_types=[Uint32], read_only_args=[place])
        for place in places
    ]


def _values(bits: Words, dtype: Dtype) -> Values:
    return [to_values([each], dtype)[0] for each in bits]


def _either(condition: Boolean, first: list, second: list) -> list:
    return [choose(condition, *pair) for pair in zip(first, second, strict=True)]
