"""A block's stable counting sort by one digit.

Each warp holds a contiguous range of the elements, striped over its lanes. The warp counts its own
digits in order, which gives each element its rank among the warp's elements of that digit. A scan
over all counters, by digit and then by warp, gives the place where each such group starts.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.device import block, warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, shared_pointer
from dsl_kernels.ops.device.order import Key
from dsl_kernels.policy.sort.arguments import DIGIT_BITS, RADIX

_COUNTERS_PER_THREAD = RADIX // warp.WARP


def own_positions(items: int) -> list[Int32]:
    """The positions, among the block's elements, of those that this thread holds."""
    thread = cute.arch.thread_idx()[0]
    first = (thread >> 5) * (warp.WARP * items) + (thread & (warp.WARP - 1))
    return [first + i * warp.WARP for i in range(items)]


def nonzero_digits(bits: Key, digits: int) -> Uint32:
    """Returns a mask in which bit i is set if digit i of `bits` is not zero."""
    tests = (Uint32(bits >> type(bits)(i * DIGIT_BITS)) & (RADIX - 1) != 0 for i in range(digits))
    return sum(choose(test, Uint32(1 << i), 0) for i, test in enumerate(tests))


@dataclass(frozen=True)
class Ranking:
    """The counting sort's state, in the first `ranking_bytes` of dynamic shared memory."""

    thread: Int32
    warps: Uint32
    posts: cute.Pointer
    counters: cute.Pointer

    @classmethod
    def of_block(cls, threads: Int32 | int) -> "Ranking":
        thread, warps = cute.arch.thread_idx()[0], Uint32(threads >> 5)
        return cls(thread, warps, shared_pointer(Int32), shared_pointer(Int32, 4 * warp.WARP))

    def places(self, digits: list[Uint32], digit_bits: int = DIGIT_BITS) -> list[Int32]:
        """Returns the sorted position of each element at `own_positions`.

        A barrier must separate two calls.
        """
        lane = Uint32(cute.arch.lane_idx())
        for i in range(_COUNTERS_PER_THREAD):
            self._own_counter(lane + i * warp.WARP)[0] = 0
        cute.arch.sync_warp()
        ranks = [self._rank_in_warp(digit, digit_bits) for digit in digits]
        cute.arch.sync_threads()
        self._scan_counters()
        cute.arch.sync_threads()
        starts = [Int32(self._own_counter(digit)[0]) for digit in digits]
        return [start + rank for start, rank in zip(starts, ranks, strict=True)]

    def start_of(self, digit: Int32) -> Int32:
        """The sorted position at which `digit` starts. Valid after a call of `places`."""
        return Int32(self._counter(Uint32(digit) * self.warps)[0])

    @cute.jit
    def _rank_in_warp(self, digit: Uint32, digit_bits: cutlass.Constexpr) -> Int32:
        peers, counter = _lanes_with_same(digit, digit_bits), self._own_counter(digit)
        rank = Int32(counter[0]) + Int32(cute.arch.popc(peers & cute.arch.lanemask_lt()))
        cute.arch.sync_warp()
        if peers & cute.arch.lanemask_gt() == 0:
            counter[0] = rank + 1
        cute.arch.sync_warp()
        return rank

    def _scan_counters(self) -> None:
        own = self._counter(Uint32(self.thread) * _COUNTERS_PER_THREAD)
        counts = [Int32(own[i]) for i in range(_COUNTERS_PER_THREAD)]
        start = block.sum_before(sum(counts[1:], counts[0]), self.posts)
        for i, count in enumerate(counts):
            own[i] = start
            start += count

    def _own_counter(self, digit: Uint32) -> cute.Tensor:
        return self._counter(digit * self.warps + Uint32(self.thread >> 5))

    def _counter(self, number: Uint32) -> cute.Tensor:
        """Counter `number`, with one word of padding per 32 counters to avoid bank conflicts."""
        return as_array(self.counters + Int32(number + (number >> Uint32(5))))


def _lanes_with_same(digit: Uint32, digit_bits: int) -> Uint32:
    """Returns the mask of the lanes that hold the same digit as this lane.

    It uses one ballot per bit, which takes the same time for any data. `match.any` does not.
    """
    # ~v is computed as v * -1 - 1, which takes load off the logic unit, this loop's bottleneck. The
    # assembler would turn a literal -1 back into a logic instruction, so the -1 is derived from the
    # block's y dimension, which is always 1.
    minus_one = -cute.arch.block_dim()[1]
    votes = "".join(
        f"and.b32 v{bit}, {{$r0}}, {1 << bit}; setp.ne.u32 is_set, v{bit}, 0;"
        f"vote.sync.ballot.b32 v{bit}, is_set, -1;"
        f"@!is_set mad.lo.s32 v{bit}, v{bit}, {{$r1}}, {{$r1}};"
        for bit in range(digit_bits)
    )
    joins = "".join(
        f"lop3.b32 all, all, v{bit}, v{bit + 1}, 0x80;" for bit in range(0, digit_bits, 2)
    )
    return cute.arch.inline_ptx(
        f"{{ .reg .pred is_set; .reg .b32 all, v<{digit_bits}>; mov.b32 all, -1;"
        f"{votes} {joins} mov.b32 {{$w0}}, all; }}",
        write_only_types=[Uint32],
        read_only_args=[digit, minus_one],
    )
