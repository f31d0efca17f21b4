"""How the backward kernel's work is divided at run time, and the scratch memory that it takes."""

from __future__ import annotations

from dsl_kernels.policy.attention.arguments import Problem, Rung
from dsl_kernels.policy.attention.backward_arguments import (
    BACKWARD_WINDOW_BLOCKS,
    ROW_TERM_FLOATS,
    BackwardPlan,
    dq_shares,
)
from dsl_kernels.policy.attention.plans import MaskSummary, heads_in_l2, window_blocks
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up

_ITEMS_A_BLOCK = 3
"""Work items wanted per block. With fewer, a mask that makes items uneven leaves SMs idle."""
_LEAST_STEPS = 8
"""A part with fewer query tiles than this spends too long on loading keys and storing results."""
_LEAST_STEPS_TO_SPLIT = 6
"""An item with fewer steps than this takes less time than the two launches that sum its parts."""


def plan(
    problem: Problem, rung: Rung, summary: MaskSummary, gpu: Gpu, *, deterministic: bool
) -> BackwardPlan:
    if rung.family == "window":
        unused = BackwardPlan._make([0] * len(BackwardPlan._fields))
        blocks = window_blocks(problem, BACKWARD_WINDOW_BLOCKS[rung.width], gpu)
        return unused._replace(blocks=blocks, head_parts=1, query_parts=1)
    query_tiles = ceil_div(problem.q_len, rung.query_tile)
    key_tiles = ceil_div(problem.kv_len, rung.key_tile)
    key_heads = problem.batch * problem.heads // problem.group
    head_parts, query_parts = _parts(problem.group, query_tiles, key_heads * key_tiles, gpu)
    # In the deterministic order, an item that spans several heads would miss L2 for its queries.
    if deterministic:
        head_parts = problem.group
    units = key_heads * head_parts * query_parts
    # Q and dO take two bytes per element, and the dQ accumulator takes four.
    section = heads_in_l2(units, 8 * rung.width * ceil_div(problem.q_len, query_parts))

    all_tiles = problem.batch * problem.heads * query_tiles
    dq_tiles = all_tiles if "q" in rung.gradients else 0
    row_terms = summary.data_offset + summary.data_bytes
    progress = row_terms + 4 * ROW_TERM_FLOATS * all_tiles
    accumulator = round_up(progress + 4 * dq_shares(rung.width) * dq_tiles, 128)
    return BackwardPlan(
        blocks=min(max(units * key_tiles, ceil_div(dq_tiles, 4)), gpu.multiprocessors),
        prepares=int(summary.state_bytes > 0),
        section=section,
        head_parts=head_parts,
        query_parts=query_parts,
        deterministic=int(deterministic),
        data_offset=summary.data_offset,
        row_terms_offset=row_terms,
        progress_offset=progress,
        accumulator_offset=accumulator,
        scratch_bytes=accumulator + 4 * rung.query_tile * rung.width * dq_tiles,
    )


def _parts(group: int, query_tiles: int, items: int, gpu: Gpu) -> tuple[int, int]:
    """Returns how many parts to split a GQA group's heads into, and then its queries.

    It splits only as far as is needed to fill the GPU.
    """
    steps = group * query_tiles
    # Unsplit, one block runs a group's heads in sequence, whereas stock spreads them over idle SMs.
    is_split = group > 1 and steps >= _LEAST_STEPS_TO_SPLIT
    spare = min(gpu.multiprocessors // items, steps) if is_split else 0
    useful = max(steps // _LEAST_STEPS, spare, 1)
    wanted = min(ceil_div(_ITEMS_A_BLOCK * gpu.multiprocessors, items), useful)
    head_parts = next(n for n in range(min(wanted, group), group + 1) if group % n == 0)
    return head_parts, max(wanted // head_parts, 1)
