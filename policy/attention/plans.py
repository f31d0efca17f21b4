"""How the forward kernels' work is divided at run time, and the scratch memory that it takes."""

from __future__ import annotations

from typing import NamedTuple

from dsl_kernels.policy.attention.arguments import (
    COUNTER_BYTES,
    PART_EXTRA,
    QUERY_TILE,
    SHORT_KEYS,
    SHORT_MOST_TILES,
    SHORT_ROWS,
    SHORT_WARPS,
    WINDOW_BLOCKS,
    ForwardPlan,
    Problem,
    Rung,
)
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import ceil_div, round_up

_SECTION_BYTES = 24 << 20
_FEW_STEPS = 16
"""Up to this many steps per block, tile skipping and load balancing cost more than they save."""
_SHORT_COLUMNS = 256
"""Resident short-query blocks per SM are this number divided by the padded head size."""
_FEWEST_SHORT_STEPS = 8


class MaskSummary(NamedTuple):
    """The scratch that a mask needs: a state byte per tile, and data on partly masked tiles."""

    state_bytes: int = 0
    data_bytes: int = 0

    @property
    def data_offset(self) -> int:
        return COUNTER_BYTES + round_up(self.state_bytes, 16)


NO_SUMMARY = MaskSummary()


def plan(problem: Problem, rung: Rung, summary: MaskSummary, gpu: Gpu) -> ForwardPlan:
    if rung.family == "window":
        return ForwardPlan(
            window_blocks(problem, WINDOW_BLOCKS[rung.width], gpu), 0, 0, 1, 0, 0, 0, 0
        )
    return (_long_plan if rung.family == "long" else _short_plan)(problem, rung, summary, gpu)


def window_blocks(problem: Problem, resident: int, gpu: Gpu) -> int:
    """The grid size of a window kernel, given that `resident` blocks fit on an SM.

    It is a multiple of the number of heads, since each block works on a single head.
    """
    room = max(resident * gpu.multiprocessors // problem.heads, 1)
    return problem.heads * ceil_div(problem.batch, ceil_div(problem.batch, room))


def heads_in_l2(heads: int, bytes_a_head: int) -> int:
    """Heads per section, when they are split into the fewest equal sections that fit in L2."""
    sections = ceil_div(heads, max(_SECTION_BYTES // bytes_a_head, 1))
    return ceil_div(heads, sections)


def _long_plan(problem: Problem, rung: Rung, summary: MaskSummary, gpu: Gpu) -> ForwardPlan:
    heads = problem.batch * problem.heads
    bytes_a_head = 2 * problem.kv_len * (problem.head_dim + problem.value_dim)
    # A bias with little reuse streams through L2 and evicts the keys, so each section is then a
    # single key head.
    streams_bias = rung.is_additive and not summary.state_bytes
    key_heads = 1 if streams_bias else heads_in_l2(heads // problem.group, bytes_a_head)
    section = key_heads * problem.group
    query_tiles = heads * ceil_div(problem.q_len, QUERY_TILE)
    blocks = min(query_tiles, gpu.multiprocessors)
    steps = ceil_div(query_tiles, blocks) * ceil_div(problem.kv_len, 128)
    if rung.mask == "none":
        prepares = problem.causal and query_tiles > blocks and steps > _FEW_STEPS
    else:
        prepares = not rung.is_additive or (summary.state_bytes > 0 and steps > _FEW_STEPS)
    scratch_bytes = summary.data_offset + summary.data_bytes if prepares else 0
    return ForwardPlan(blocks, int(prepares), section, 1, 0, 0, summary.data_offset, scratch_bytes)


def _short_plan(problem: Problem, rung: Rung, summary: MaskSummary, gpu: Gpu) -> ForwardPlan:
    rows = problem.group * problem.q_len
    teams = problem.batch * (problem.heads // problem.group) * ceil_div(rows, SHORT_ROWS)
    # A team is the blocks that serve one tile of rows. A one-warp block needs a quarter of the
    # shared memory, so four times as many teams run at once.
    is_crowded = teams >= 4 * SHORT_WARPS * gpu.multiprocessors
    most_alone = SHORT_KEYS * (SHORT_MOST_TILES if is_crowded else 1)
    warps = 1 if problem.kv_len <= most_alone else SHORT_WARPS
    steps = ceil_div(problem.kv_len, SHORT_KEYS * warps)
    # A second wave of blocks evens out a batch's different lengths.
    waves = 2 if problem.batch > 1 and rung.mask != "none" else 1
    resident = gpu.multiprocessors * (_SHORT_COLUMNS // rung.width)
    filling = min(waves * resident // teams, steps // _FEWEST_SHORT_STEPS)
    # Even tiny splits are worth giving to idle SMs, if they save more than the merge launch costs.
    spreading = min(gpu.multiprocessors // teams, steps) if steps > 4 else 1
    splits = max(filling, spreading, ceil_div(steps, SHORT_MOST_TILES))

    tile_bits = (ceil_div(steps, splits) - 1).bit_length()
    parts = problem.batch * problem.heads * problem.q_len * splits if splits > 1 else 0
    offset = summary.data_offset if summary.state_bytes else 0
    scratch_bytes = offset + parts * 4 * (rung.width + PART_EXTRA)
    return ForwardPlan(teams * splits, 0, 0, splits, tile_bits, warps, offset, scratch_bytes)
