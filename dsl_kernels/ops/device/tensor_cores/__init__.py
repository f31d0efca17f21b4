"""The parts of a kernel that multiplies tiles of 16-bit floats into float32 accumulators.

    fragment  a thread's share of an accumulator, in the layout of both kinds of product
    rolled    a loop over a fragment, for code that is too large to unroll
    mma       one warp's products, from padded tiles that `cp.async` fills (sm_80 and later)
    wgmma     one warpgroup's asynchronous products, from swizzled tiles (sm_90)
    swizzled  the shape of those tiles, and copies between them and fragments
    tma       loads of those tiles from global memory
    ring      the barriers by which some warps hand stages of shared memory to others
    storage   the layout of a block's shared memory

In a kernel on `wgmma`, each side counts its uses of a ring, and both follow the same schedule:

    producer warp             consumer warps
    ring.await_empty(n)       ring.await_full(n)
    source.load(ring, n, at)  wgmma.start(accumulator, ..., plain(ring.tile(n)), ...)
                              wgmma.wait(pending=0), and then ring.release(n)

`tests/support/tiny_products.py` has a whole product of each kind.
"""
