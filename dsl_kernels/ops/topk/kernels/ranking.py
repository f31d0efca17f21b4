"""Puts the survivors in order and writes the first k."""

import cutlass
from cutlass import Int32, Uint64, cute

from dsl_kernels.ops.device.memory import as_array, count_up, store_vector
from dsl_kernels.ops.topk.kernels.groups import GroupedRow
from dsl_kernels.ops.topk.kernels.narrow import Window
from dsl_kernels.ops.topk.kernels.rows import Results
from dsl_kernels.ops.topk.kernels.workspace import Workspace
from dsl_kernels.policy.topk_plan import BINS_PER_THREAD

# Ranking within a bin is quadratic. Past this size a sorting network is cheaper.
_CROWDED_BIN = 128


@cute.jit
def write_ranked(
    row: GroupedRow, count: Int32, window: Window, k: Int32, results: Results, space: Workspace
) -> None:
    """`window` must cover every survivor, and the bins must be clear."""
    _sort_into_bins(count, window, space)
    binned = as_array(space.binned)
    if as_array(space.crowded)[0] == 0:
        for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
            entry = Uint64(binned[slot])
            place = _place_by_counting(entry, window, binned)
            if place < k:
                results.write(place, *row.unpack(entry))
    else:
        _sort_by_network(binned, count, space)
        for slot in cutlass.range(space.thread, k, space.threads, unroll=1):
            results.write(slot, *row.unpack(Uint64(binned[slot])))


@cute.jit
def _sort_into_bins(count: Int32, window: Window, space: Workspace) -> None:
    """A counting sort from `survivors` to `binned`. Each bin is left holding its end."""
    survivors, binned = as_array(space.survivors), as_array(space.binned)
    for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
        count_up(window.bin_of(Uint64(survivors[slot])))
    cute.arch.sync_threads()

    edges, _total = space.sum_bins()
    store_vector(space.own_bins, edges[:-1])
    if cutlass.max([edges[i + 1] - edges[i] for i in range(BINS_PER_THREAD)]) > _CROWDED_BIN:
        count_up(space.crowded)
    cute.arch.sync_threads()

    for slot in cutlass.range(space.thread, count, space.threads, unroll=1):
        entry = Uint64(survivors[slot])
        target = count_up(window.bin_of(entry))
        binned[target] = entry
    cute.arch.sync_threads()


@cute.jit
def _place_by_counting(entry: Uint64, window: Window, binned: cute.Tensor) -> Int32:
    ends = as_array(window.bin_of(entry) - 1)
    start, end = ends[0], ends[1]
    place = start
    for other in cutlass.range(start, end, unroll=1):
        place += Int32(Uint64(binned[other]) < entry)
    return place


@cute.jit
def _sort_by_network(entries: cute.Tensor, count: Int32, space: Workspace) -> None:
    """A bitonic sort whose every comparison is ascending, so that any count needs no padding."""
    half = Int32(1)
    while half < count:
        flip, distance = 2 * half - 1, half
        while distance > 0:
            for pair in cutlass.range(space.thread, count, space.threads, unroll=1):
                lower = pair + (pair & -distance)
                if lower ^ flip < count:
                    first, second = Uint64(entries[lower]), Uint64(entries[lower ^ flip])
                    if second < first:
                        entries[lower], entries[lower ^ flip] = second, first
            cute.arch.sync_threads()
            distance >>= 1
            flip = distance
        half *= 2
