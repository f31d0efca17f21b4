"""Block-wide collectives. Each includes a barrier, so every thread must call it.

`posts` points to shared memory with one word per warp, through which the warps exchange values. A
barrier must separate two uses of the same `posts`.
"""

from cutlass import Int32, Uint32, cute

from dsl_kernels.ops.device import warp
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.ops.device.memory import as_array


def sum_before(value: Int32, posts: cute.Pointer) -> Int32:
    """An exclusive prefix sum: the sum of `value` over the threads before this one."""
    through = warp.running_sum(value)
    earlier = _exchange(through, posts, warps=cute.arch.thread_idx()[0] >> 5)
    return cute.arch.warp_redux_sync(earlier, "add") + through - value


def any_bits(mask: Uint32, posts: cute.Pointer) -> Uint32:
    """The bits that are set in any thread's mask."""
    in_warp = Int32(cute.arch.warp_redux_sync(mask, "or"))
    posted = _exchange(in_warp, posts, warps=cute.arch.block_dim()[0] >> 5)
    return Uint32(cute.arch.warp_redux_sync(posted, "or"))


@cute.jit
def _exchange(value: Int32, posts: cute.Pointer, warps: Int32) -> Int32:
    """Each warp publishes its last lane's value. Lane i gets warp i's, or 0 if `i >= warps`."""
    lane, slots = cute.arch.lane_idx(), as_array(posts)
    if lane == warp.WARP - 1:
        slots[cute.arch.thread_idx()[0] >> 5] = value
    cute.arch.sync_threads()
    return choose(lane < warps, Int32(slots[lane]), 0)
