"""How top-k's kernels for a large k are launched."""

from __future__ import annotations

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.selection import plans as selection
from dsl_kernels.policy.selection.arguments import KTH
from dsl_kernels.policy.sizes import round_up
from dsl_kernels.policy.sort import plans as sorting
from dsl_kernels.policy.sort.arguments import RADIX
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.topk.large_arguments import LargePlan


def large_plan(layout: Layout, item_size: int, gpu: Gpu) -> tuple[LargePlan, int]:
    """The plan, and the bytes of scratch that it needs."""
    rows, n, k = layout[:3]
    selecting = selection.split(KTH, k, rows, n, item_size, gpu)
    partition = sorting.chunks(rows, n, gpu)
    chosen = Layout(rows, k, k, 1, layout.inner, rows, 1, 1, k, 0, 0, 0)
    sort = sorting.for_passes(rows, k, item_size, gpu, descending=False, is_float=True)

    indices = round_up(rows * k * item_size, 16)
    windows = indices + round_up(rows * k * 4, 16)
    counts = windows + round_up(rows * 8, 16)
    shared = counts + rows * partition.per_row * RADIX * 4
    size = shared + max(4 * selection.scratch_words(rows, selecting), rows * sort.scratch_pitch)
    return LargePlan(selecting, partition, chosen, sort, indices, windows, counts, shared), size
