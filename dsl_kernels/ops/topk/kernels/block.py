"""The `block` family: one block finds a row's top k from the best key of each group.

It serves rows of any length, and any k that fits in shared memory. `groups.py` defines groups. With
enough rows, each block reads its own row. With a few long rows, an earlier launch (`summarise`)
spreads the reading over the whole GPU, and leaves the groups' best keys in scratch memory.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, Uint64, cute

from dsl_kernels.ops.device.bits import choose, high_word
from dsl_kernels.ops.device.histogram import Window
from dsl_kernels.ops.device.launch import await_previous_kernel, follow_previous_kernel
from dsl_kernels.ops.device.memory import as_array, generic_pointer, global_pointer
from dsl_kernels.ops.topk.kernels.candidates import Candidates, GroupBests
from dsl_kernels.ops.topk.kernels.groups import NO_KEY, GroupedRow, summarise_tile
from dsl_kernels.ops.topk.kernels.narrow import Search, first_with, last_with, narrow
from dsl_kernels.ops.topk.kernels.order import WordOrder
from dsl_kernels.ops.topk.kernels.ranking import write_ranked
from dsl_kernels.ops.topk.kernels.rows import locate_results, locate_row
from dsl_kernels.ops.topk.kernels.workspace import Workspace
from dsl_kernels.policy.histogram import MOST_THREADS
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.topk.plan import SPLIT_THREADS, TopKPlan


@dataclass(frozen=True)
class BlockTopK:
    order: WordOrder
    strided: bool
    early: bool

    @cute.jit
    def __call__(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        layout: Layout,
        plan: TopKPlan,
        stream: CUstream,
    ) -> None:
        if plan.splits > 0:
            self.summarise(source, scratch, layout, plan).launch(
                grid=(layout.rows, plan.splits),
                block=SPLIT_THREADS,
                stream=stream,
                use_pdl=self.early,
            )
        self.select(source, values, indices, scratch, layout, plan).launch(
            grid=layout.rows,
            block=plan.threads,
            max_number_threads=(MOST_THREADS, 1, 1),
            min_blocks_per_mp=1,
            smem=plan.shared_bytes,
            stream=stream,
            use_pdl=self.early,
        )

    @cute.kernel
    def summarise(self, source: Int64, scratch: Int64, layout: Layout, plan: TopKPlan) -> None:
        row = self.own_row(source, layout, plan)
        tile = (cute.arch.block_idx()[1] * SPLIT_THREADS + cute.arch.thread_idx()[0]) >> 5
        follow_previous_kernel(self.early)
        if tile < row.tiles:
            bests = global_pointer(Uint32, self.own_scratch(scratch, plan))
            summarise_tile(row, tile, cute.arch.lane_idx(), bests)

    @cute.kernel
    def select(
        self,
        source: Int64,
        values: Int64,
        indices: Int64,
        scratch: Int64,
        layout: Layout,
        plan: TopKPlan,
    ) -> None:
        row, k = self.own_row(source, layout, plan), layout.k
        space = Workspace.of(plan.threads, plan.group_room, plan.room)
        address = choose(
            plan.splits > 0, self.own_scratch(scratch, plan), generic_pointer(space.group_bests)
        )
        bests = GroupBests(row, cute.make_ptr(Uint32, address, cute.AddressSpace.generic), space)
        space.clear()
        await_previous_kernel(self.early)

        loose = row.loose_entry(space.thread)
        own = bests.own_best() if plan.splits > 0 else self.read_row(row, space)
        # `likely` is the worst of the threads' best keys. It is the first guess at a bound: the
        # elements that pass it typically number several times the thread count.
        best, likely = space.key_range(
            cutlass.min(own, high_word(loose)), choose(own != Uint32(NO_KEY), own, 0)
        )
        search = Search(first_with(best), last_with(likely), self.order.no_bound)

        bound = search.ceiling
        if row.groups > space.group_room:
            bound = narrow(bests, search, k, space.group_room, space)
        candidates = Candidates(row, bests.choose(bound), loose, space)
        candidates.prefetch()
        count, window = self.find_survivors(candidates, search, row.element_bound(bound), k)

        results = locate_results(row.row, values, indices, layout, cute.arch.block_idx()[0])
        write_ranked(row, count, window, k, results, space)

    def own_row(self, source: Int64, layout: Layout, plan: TopKPlan) -> GroupedRow:
        step = layout.step if self.strided else 1
        row = locate_row(self.order, source, layout, cute.arch.block_idx()[0], step)
        return GroupedRow.of(row, self.strided, plan.group_bits)

    def own_scratch(self, scratch: Int64, plan: TopKPlan) -> Int64:
        return scratch + Int64(cute.arch.block_idx()[0]) * Int64(plan.scratch_pitch)

    @cute.jit
    def read_row(self, row: GroupedRow, space: Workspace) -> Uint32:
        """Leaves the groups' best keys in shared memory. Returns the best that this thread read."""
        own = Uint32(NO_KEY)
        for tile in cutlass.range(space.thread >> 5, row.tiles, space.threads >> 5, unroll=1):
            own = cutlass.min(own, summarise_tile(row, tile, space.lane, space.group_bests))
        return own

    @cute.jit
    def find_survivors(
        self, candidates: Candidates, search: Search, bound: Uint64, k: Int32
    ) -> tuple[Int32, Window]:
        """Lists the best entries: at least k, and at most `room`. Returns their count and range.

        The bound derived from the groups is nearly always tight enough. If good elements cluster in
        the same groups, that bound lets too many through, and radix selection over the candidates
        themselves then tightens it.
        """
        space, counter = candidates.space, as_array(candidates.space.survivor_count)
        too_many = (candidates.row.groups <= space.group_room) & (
            candidates.row.row.length > space.room
        )
        count, best, worst = Int32(0), Uint32(0), Uint32(0)
        listed = cutlass.Boolean(False)
        while not listed:
            if too_many:
                bound = narrow(candidates, _under(search, bound), k, space.room, space)
                if space.thread == 0:
                    counter[0] = 0
                cute.arch.sync_threads()
            best, worst = space.key_range(*candidates.collect(bound))
            count = counter[0]
            listed = too_many | (count <= space.room)
            too_many = cutlass.Boolean(True)
        window = Window.over(first_with(best), cutlass.min(bound, last_with(worst)), space)
        return cutlass.min(count, space.room), window


def _under(search: Search, bound: Uint64) -> Search:
    """Restricts the search to entries up to `bound`.

    The first guess stops short of the bound's own key. Entries that tie with that key then get a
    round of their own, which splits them by index.
    """
    tied = first_with(high_word(bound))
    guess = choose(tied > search.low, cutlass.min(search.guess, tied - Uint64(1)), bound)
    return Search(search.low, guess, bound)
