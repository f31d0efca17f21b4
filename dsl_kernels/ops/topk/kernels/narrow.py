"""Radix selection over a moving window: finds a bound that few more than k entries pass."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import cutlass
from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import bit_length, choose, join
from dsl_kernels.ops.device.memory import count_up, load_vector, store_vector
from dsl_kernels.ops.topk.kernels.workspace import Workspace
from dsl_kernels.policy.topk.plan import BINS_PER_THREAD

# A round settles at least 7 of an entry's 64 bits, so this many are reached only if the input is
# being written while we read it. The result is then garbage, but the kernel still ends.
_MOST_ROUNDS = 12


def first_with(key: Uint32) -> Uint64:
    return join(key, Uint32(0))


def last_with(key: Uint32) -> Uint64:
    return join(key, Uint32(0xFFFFFFFF))


@dataclass(frozen=True)
class Window:
    """The entries from `low` to `low + span`, spread evenly over the block's bins."""

    low: Uint64
    span: Uint64
    shift: Uint64
    bins: cute.Pointer

    @classmethod
    def over(cls, low: Uint64, high: Uint64, space: Workspace) -> "Window":
        shift = cutlass.max(bit_length(high - low) - space.bin_bits, 0)
        return cls(low, high - low, Uint64(Uint32(shift)), space.bins)

    def bin_of(self, entry: Uint64) -> cute.Pointer:
        return self.bins + Int32((entry - self.low) >> self.shift)

    def start_of(self, bin_number: Int32) -> Uint64:
        return self.low + (Uint64(Uint32(bin_number)) << self.shift)

    def end_of(self, bin_number: Int32) -> Uint64:
        return self.low + cutlass.min(
            (Uint64(Uint32(bin_number + 1)) << self.shift) - Uint64(1), self.span
        )

    @cute.jit
    def tally(self, entry: Uint64) -> None:
        if entry - self.low <= self.span:
            count_up(self.bin_of(entry))


class Search(NamedTuple):
    """No entry is below `low`, and at least k pass `ceiling`. Rounds start with `guess`."""

    low: Uint64
    guess: Uint64
    ceiling: Uint64


class Entries(Protocol):
    def tally(self, window: Window) -> None:
        """The block calls `window.tally` once for each entry."""


@cute.jit
def narrow(entries: Entries, search: Search, k: Int32, room: Int32, space: Workspace) -> Uint64:
    """A bound that at least `k` and at most `room` of the entries pass.

    Entries are distinct, so ties among keys only cost further rounds. The bins start and end clear.
    """
    low, high, ceiling = search
    below = Int32(0)
    rounds = Int32(_MOST_ROUNDS)
    while rounds > 0:
        window = Window.over(low, high, space)
        entries.tally(window)
        cute.arch.sync_threads()
        total = _find_cut(k - below, space)
        rounds -= 1
        if below + total < k:
            below += total
            low, high = high + Uint64(1), ceiling
        else:
            cut = load_vector(space.cut, 4)
            low, high = window.start_of(cut[0]), window.end_of(cut[0])
            rounds = choose(below + cut[2] > room, rounds, 0)
            below += cut[1]
    return high


@cute.jit
def _find_cut(wanted: Int32, space: Workspace) -> Int32:
    """Posts the bin of the `wanted`-th entry, with the counts before and through it.

    Returns the number of entries in all bins.
    """
    edges, total = space.sum_bins()
    space.clear_own_bins()
    if (edges[0] < wanted) & (wanted <= edges[-1]):
        own, before, through = Int32(0), edges[0], edges[1]
        for i in cutlass.range_constexpr(1, BINS_PER_THREAD):
            later = edges[i] < wanted
            own = choose(later, Int32(i), own)
            before = choose(later, edges[i], before)
            through = choose(later, edges[i + 1], through)
        store_vector(space.cut, [space.thread * BINS_PER_THREAD + own, before, through, Int32(0)])
    cute.arch.sync_threads()
    return total
