"""A block's histogram in shared memory, with which radix selection finds the k-th key."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import bit_length, choose
from dsl_kernels.ops.device.memory import as_array, count_up, load_vector, store_vector
from dsl_kernels.ops.device.order import Key
from dsl_kernels.policy.histogram import BINS_PER_THREAD, HEADER_WORDS, MOST_THREADS

# Offsets in the header, in words. The first three fields have one word per warp.
_LOWS, _HIGHS, _TOTALS, _CUT, _COUNTERS = 0, 32, 64, 96, 100


@dataclass(frozen=True)
class Histogram:
    """A header and then the bins, at the start of dynamic shared memory.

    The number of threads must be a power of two.
    """

    thread: Int32
    threads: Int32
    header: cute.Pointer

    @classmethod
    def of(cls, threads: Int32, *more_fields: Int32) -> Any:
        # Passing the address through a shuffle keeps it in a register. Otherwise the compiler
        # derives it again from a slow special register at each use.
        address = warp.from_lane(Int32(cute.arch.get_dyn_smem(Int32, alignment=16).toint()), 0)
        header = cute.make_ptr(Int32, address, cute.AddressSpace.smem, assumed_align=16)
        # The mask does not change the value. It tells the compiler that loops which step by
        # `threads` run forwards.
        threads = threads & (2 * MOST_THREADS - warp.WARP)
        return cls(cute.arch.thread_idx()[0], threads, header, *more_fields)

    @property
    def lane(self) -> Int32:
        return self.thread & (warp.WARP - 1)

    @property
    def cut(self) -> cute.Pointer:
        """Where `find_cut` leaves its answer."""
        return self.header + _CUT

    def counter(self, number: int) -> cute.Pointer:
        """One of three counters for the kernel's own use."""
        return self.header + (_COUNTERS + number)

    @property
    def bins(self) -> cute.Pointer:
        """The word before the first bin is always zero."""
        return self.header + HEADER_WORDS

    @property
    def own_bins(self) -> cute.Pointer:
        return self.bins + self.thread * BINS_PER_THREAD

    @property
    def bin_bits(self) -> Int32:
        return 31 - Int32(cute.arch.clz(self.threads * BINS_PER_THREAD))

    @cute.jit
    def clear(self) -> None:
        """Zeroes the counters and bins. A barrier must follow."""
        self.clear_own_bins()
        counter = self.counter(0) + self.thread
        if self.thread < HEADER_WORDS - _COUNTERS:
            as_array(counter)[0] = 0

    def clear_own_bins(self) -> None:
        store_vector(self.own_bins, [Int32(0)] * BINS_PER_THREAD)

    def key_range(self, low: Uint32, high: Uint32) -> tuple[Uint32, Uint32]:
        """The least `low` and greatest `high` in the block. Includes a barrier."""
        self._post(_LOWS, Int32(cute.arch.warp_redux_sync(low, "min")))
        self._post(_HIGHS, Int32(cute.arch.warp_redux_sync(high, "max")))
        cute.arch.sync_threads()
        return (
            cute.arch.warp_redux_sync(Uint32(self._posted(_LOWS)), "min"),
            cute.arch.warp_redux_sync(Uint32(self._posted(_HIGHS)), "max"),
        )

    def sum_bins(self) -> tuple[list[Int32], Int32]:
        """Prefix-sums the bins, and returns `(edges, total)`. Includes a barrier.

        `edges` holds the number of entries before each of this thread's bins, and then the number
        up to the end of its last bin. `total` is the number of entries in all bins.
        """
        counts = load_vector(self.own_bins, BINS_PER_THREAD)
        own = sum(counts[1:], counts[0])
        through = warp.running_sum(own)
        self._post(_TOTALS, through)
        cute.arch.sync_threads()
        lane, totals = self.lane, self._posted(_TOTALS)
        earlier = cute.arch.warp_redux_sync(choose(lane < self.thread >> 5, totals, 0), "add")
        edges = [earlier + through - own]
        for count in counts:
            edges.append(edges[-1] + count)
        return edges, cute.arch.warp_redux_sync(choose(lane < self.threads >> 5, totals, 0), "add")

    @cute.jit
    def find_cut(self, wanted: Int32) -> Int32:
        """Finds the bin that holds the `wanted`-th entry, counting from 1.

        Stores three words at `cut`: the bin's number, the count of entries before the bin, and that
        count including the bin. Returns the number of entries in all bins, and clears the bins.
        Ends in a barrier.
        """
        edges, total = self.sum_bins()
        self.clear_own_bins()
        if (edges[0] < wanted) & (wanted <= edges[-1]):
            own, before, through = Int32(0), edges[0], edges[1]
            for i in cutlass.range_constexpr(1, BINS_PER_THREAD):
                later = edges[i] < wanted
                own = choose(later, Int32(i), own)
                before = choose(later, edges[i], before)
                through = choose(later, edges[i + 1], through)
            store_vector(self.cut, [self.thread * BINS_PER_THREAD + own, before, through, Int32(0)])
        cute.arch.sync_threads()
        return total

    @cute.jit
    def _post(self, offset: int, value: Int32) -> None:
        """Publishes the last lane's value for its warp."""
        slot = as_array(self.header + offset + (self.thread >> 5))
        if self.lane == warp.WARP - 1:
            slot[0] = value

    def _posted(self, offset: int) -> Int32:
        """Lane i gets the value that warp i published. Lanes past the last warp wrap around."""
        return as_array(self.header)[offset + (self.lane & (self.threads >> 5) - 1)]


@dataclass(frozen=True)
class Window:
    """The entries from `low` to `low + span`, spread evenly over the block's bins."""

    low: Key
    span: Key
    shift: Key
    bins: cute.Pointer

    @classmethod
    def over(cls, low: Key, high: Key, histogram: Histogram) -> "Window":
        shift = cutlass.max(bit_length(high - low) - histogram.bin_bits, 0)
        return cls(low, high - low, type(low)(Uint32(shift)), histogram.bins)

    def bin_of(self, entry: Key) -> cute.Pointer:
        return self.bins + Int32((entry - self.low) >> self.shift)

    def start_of(self, bin_number: Int32) -> Key:
        return self.low + (type(self.low)(Uint32(bin_number)) << self.shift)

    def end_of(self, bin_number: Int32) -> Key:
        kind = type(self.low)
        return self.low + cutlass.min(
            (kind(Uint32(bin_number + 1)) << self.shift) - kind(1), self.span
        )

    @cute.jit
    def tally(self, entry: Key) -> None:
        if entry - self.low <= self.span:
            count_up(self.bin_of(entry))
