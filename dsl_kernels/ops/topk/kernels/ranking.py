"""Puts the survivors in order and writes the first k.

A counting sort spreads the survivors over bins. Each survivor then finds its rank by counting the
smaller entries in its bin. The bins are normally equal slices of the survivors' range. If ties or
outliers crowd one of those bins, the bins' edges come from a sorted sample of the survivors
instead.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import bit_length, choose
from dsl_kernels.ops.device.histogram import Window
from dsl_kernels.ops.device.memory import as_array, count_up, store_vector
from dsl_kernels.ops.topk.kernels.groups import GroupedRow
from dsl_kernels.ops.topk.kernels.rows import Results
from dsl_kernels.ops.topk.kernels.workspace import Workspace
from dsl_kernels.policy.histogram import BINS_PER_THREAD
from dsl_kernels.policy.topk.plan import RANK_STEP

# Ranking within a bin is quadratic. Sorting a sample first is cheaper if the fullest bin has more
# than _CROWDED_BIN entries, and its size times the survivor count exceeds _MANY_COMPARISONS.
_CROWDED_BIN, _MANY_COMPARISONS = 64, 12 << 10


@dataclass(frozen=True)
class Splitters:
    """A sorted sample of the survivors, whose size is a power of two."""

    sample: cute.Tensor
    size: Int32
    bins: cute.Pointer

    @cute.jit
    def bin_of(self, entry: Uint64) -> cute.Pointer:
        before, step = Int32(0), self.size >> 1
        while step > 0:
            before += choose(Uint64(self.sample[_spread(before + step)]) <= entry, step, 0)
            step >>= 1
        return self.bins + before


@cute.jit
def write_ranked(
    row: GroupedRow, count: Int32, window: Window, k: Int32, results: Results, space: Workspace
) -> None:
    """`window` must cover every survivor, and the bins must be clear."""
    _size_bins(window, count, space)
    if as_array(space.crowded)[0] == 0:
        _rank(window, row, count, k, results, space)
    else:
        space.clear_own_bins()
        splitters = _sample(count, space)
        _size_bins(splitters, count, space)
        _rank(splitters, row, count, k, results, space)


@cute.jit
def _size_bins(binning: Window | Splitters, count: Int32, space: Workspace) -> None:
    """Sets each bin's counter to the bin's start offset, and records whether any bin is crowded."""
    survivors = as_array(space.survivors)
    for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
        count_up(binning.bin_of(Uint64(survivors[slot])))
    cute.arch.sync_threads()

    edges, _total = space.sum_bins()
    store_vector(space.own_bins, edges[:-1])
    fullest = cutlass.max([edges[i + 1] - edges[i] for i in range(BINS_PER_THREAD)])
    if (fullest > _CROWDED_BIN) & (fullest * count > _MANY_COMPARISONS):
        count_up(space.crowded)
    cute.arch.sync_threads()


@cute.jit
def _rank(
    binning: Window | Splitters,
    row: GroupedRow,
    count: Int32,
    k: Int32,
    results: Results,
    space: Workspace,
) -> None:
    survivors, binned = as_array(space.survivors), as_array(space.binned)
    for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
        entry = Uint64(survivors[slot])
        target = count_up(binning.bin_of(entry))
        binned[target] = entry
    if space.thread < RANK_STEP:
        binned[count + space.thread] = Uint64(0xFFFFFFFFFFFFFFFF)
    cute.arch.sync_threads()

    # Each bin's counter holds the bin's end at this point, so the previous counter holds its start.
    for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
        entry = Uint64(binned[slot])
        ends = as_array(binning.bin_of(entry) - 1)
        place = ends[0]
        # A step may run past the bin's end, where every entry is greater and so adds nothing to the
        # rank.
        for other in cutlass.range(ends[0], choose(ends[0] < k, ends[1], 0), RANK_STEP, unroll=1):
            place += sum(Int32(Uint64(binned[other + i]) < entry) for i in range(RANK_STEP))
        if place < k:
            results.write(place, *row.unpack(entry))


@cute.jit
def _sample(count: Int32, space: Workspace) -> Splitters:
    """Samples the survivors, and sorts the sample.

    It takes one survivor from each stretch of four or more. The offset within a stretch is a hash,
    so periodic data cannot bias the sample.
    """
    size_bits = bit_length(Uint32(cutlass.min(count >> 2, space.threads))) - 1
    size, stretch, sample = 1 << size_bits, count >> size_bits, as_array(space.sample)
    if space.thread < size:
        offset = cute.arch.mul_hi(Uint32(space.thread) * Uint32(0x9E3779B9), Uint32(stretch))
        sample[_spread(space.thread)] = as_array(space.survivors)[
            (space.thread * count >> size_bits) + Int32(offset)
        ]
    cute.arch.sync_threads()
    _sort(sample, size, space.thread)
    return Splitters(sample, size, space.bins)


@cute.jit
def _sort(entries: cute.Tensor, size: Int32, thread: Int32) -> None:
    """A bitonic sort, with a thread for each comparison."""
    half = Int32(1)
    while half < size:
        flip, distance = 2 * half - 1, half
        while distance > 0:
            lower = thread + (thread & -distance)
            if lower < size:
                here, there = _spread(lower), _spread(lower ^ flip)
                first, second = Uint64(entries[here]), Uint64(entries[there])
                if second < first:
                    entries[here], entries[there] = second, first
            cute.arch.sync_threads()
            distance >>= 1
            flip = distance
        half *= 2


def _spread(index: Int32) -> Int32:
    """Swizzles a sample index. Otherwise a binary search's strides would all hit the same bank."""
    return index ^ (index >> 4 & 15)
