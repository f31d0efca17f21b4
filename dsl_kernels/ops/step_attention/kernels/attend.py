"""The kernel. If the cache is settled, a block's time goes like this:

    while the previous kernel runs   read `slot`, copy the newest tiles, read the norm's weights
    once it has ended                read the mask, and prepare the token's heads
    after a barrier                  let the next kernel start, insert the new key, and attend
    after a barrier                  merge the parts

Otherwise the block waits for the previous kernel before it does any of that.
"""

from dataclasses import dataclass

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint64, cute

from dsl_kernels.ops.attention.kernels.forward.softmax import Softmax
from dsl_kernels.ops.device.assertions import fail_assertion
from dsl_kernels.ops.device.launch import await_previous_kernel, release_next_kernel
from dsl_kernels.ops.device.rows.vectors import array_at
from dsl_kernels.ops.device.tensor_cores import fragment
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.ops.step_attention.kernels.parts import Cluster, Merge
from dsl_kernels.ops.step_attention.kernels.share import Layout, Share, Variant, grid_of, scale_log2
from dsl_kernels.ops.step_attention.kernels.tiles import Tiles
from dsl_kernels.ops.step_attention.kernels.token import Token
from dsl_kernels.policy.step_attention.arguments import MOST_WARPS, Cache, Call

_ALL_SHARED = 100
"""Asks for all of a multiprocessor's shared memory, so that other kernels fit beside ours."""


@dataclass(frozen=True)
class Attend:
    variant: Variant

    @cute.jit
    def __call__(self, call: Call, stream: CUstream) -> None:
        self.kernel(call).launch(
            grid=grid_of(call),
            block=call.plan.warps * WARP,
            cluster=(Int32(1) << call.plan.block_bits, 1, 1),
            max_number_threads=(MOST_WARPS * WARP, 1, 1),
            min_blocks_per_mp=2 if self.variant.size <= 128 else 1,
            smem=Layout(self.variant, call).end,
            preferred_smem_carveout=_ALL_SHARED,
            stream=stream,
            use_pdl=True,
        )
        if call.plan.clusters > 1:
            Merge(self.variant).launch(call, stream)

    @cute.kernel
    def kernel(self, call: Call) -> None:
        share = Share.of(self.variant, call)
        token, cluster = Token(share), Cluster.of(share)
        cluster.open_inbox()
        if call.cache.is_settled == 0:
            await_previous_kernel()
        early = token.anticipate()
        tiles = Tiles(share, _read_slot(call.cache))
        started = tiles.start_newest()
        cluster.await_inboxes()

        await_previous_kernel()
        mask = tiles.load_mask(tiles.newest)
        token.prepare(early)
        cute.arch.sync_threads()
        # Any sooner, the next kernel's early loads would compete with those of the token.
        release_next_kernel()

        if share.has_new_key & (share.warp == 0):
            tiles.insert_new()
        acc_o, softmax = fragment.zeros(self.variant.size), Softmax.start(scale_log2(call))
        tiles.attend(started, mask, acc_o, softmax)
        cluster.post(acc_o, softmax)
        cute.arch.sync_threads()
        cluster.merge()


@cute.jit
def _read_slot(cache: Cache) -> Int32:
    slot = array_at(cache.slot, Int64)[0]
    if Uint64(slot) >= Uint64(cache.capacity):
        fail_assertion("step_attention", "slot >= 0 && slot < capacity")
    return Int32(slot)
