"""A block's shared memory, and the block-wide steps that go through it."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array, load_vector, store_vector
from dsl_kernels.policy.topk.plan import BINS_PER_THREAD, HEADER_WORDS, MOST_THREADS, Plan

# Offsets in the header, in words. A value for each warp takes 32.
_LOWS, _HIGHS, _TOTALS, _CUT, _GROUP_COUNT, _SURVIVOR_COUNT, _CROWDED = 0, 32, 64, 96, 100, 101, 102


@dataclass(frozen=True)
class Workspace:
    """In order: the header, the bins, the chosen groups, and two lists of survivors.

    What is needed at different times shares memory: the groups' best keys with the survivors, and
    the chosen groups with a sample of the survivors.
    """

    thread: Int32
    threads: Int32
    group_room: Int32
    room: Int32
    header: cute.Pointer

    @classmethod
    def of(cls, plan: Plan) -> "Workspace":
        # Passing through a shuffle keeps the address in a register. Otherwise each use derives
        # it again from a slow special register.
        address = warp.from_lane(Int32(cute.arch.get_dyn_smem(Int32, alignment=16).toint()), 0)
        header = cute.make_ptr(Int32, address, cute.AddressSpace.smem, assumed_align=16)
        # The mask changes nothing, and tells the compiler that loops step forwards.
        threads = plan.threads & (2 * MOST_THREADS - warp.WARP)
        return cls(cute.arch.thread_idx()[0], threads, plan.group_room, plan.room, header)

    @property
    def lane(self) -> Int32:
        return self.thread & (warp.WARP - 1)

    @property
    def cut(self) -> cute.Pointer:
        return self.header + _CUT

    @property
    def group_count(self) -> cute.Pointer:
        return self.header + _GROUP_COUNT

    @property
    def survivor_count(self) -> cute.Pointer:
        return self.header + _SURVIVOR_COUNT

    @property
    def crowded(self) -> cute.Pointer:
        return self.header + _CROWDED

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

    @property
    def chosen_groups(self) -> cute.Pointer:
        return self.bins + self.threads * BINS_PER_THREAD

    @property
    def sample(self) -> cute.Pointer:
        return _recast(self.chosen_groups, Uint64)

    @property
    def group_bests(self) -> cute.Pointer:
        return _recast(self.chosen_groups + self.group_room, Uint32)

    @property
    def survivors(self) -> cute.Pointer:
        return _recast(self.group_bests, Uint64)

    @property
    def binned(self) -> cute.Pointer:
        return self.survivors + self.room

    @cute.jit
    def clear(self) -> None:
        """Zeroes the counters and bins. A barrier must follow."""
        self.clear_own_bins()
        counter = self.group_count + self.thread
        if self.thread < HEADER_WORDS - _GROUP_COUNT:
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
        """The entries before each of this thread's bins and after its last, and those in all.

        Includes a barrier.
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
    def _post(self, offset: int, value: Int32) -> None:
        """Publishes the last lane's value for its warp."""
        slot = as_array(self.header + offset + (self.thread >> 5))
        if self.lane == warp.WARP - 1:
            slot[0] = value

    def _posted(self, offset: int) -> Int32:
        """One warp's value for each lane; spare lanes repeat them."""
        return as_array(self.header)[offset + (self.lane & (self.threads >> 5) - 1)]


def _recast(pointer: cute.Pointer, dtype: type[cutlass.Numeric]) -> cute.Pointer:
    return cute.make_ptr(dtype, pointer.toint(), cute.AddressSpace.smem, assumed_align=8)
