"""The arguments that attention's kernels take, and how their work is divided at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.sizes import Wide, ceil_div, round_up
from dsl_kernels.policy.spec import Spec

QUERY_TILE = 128
"""Queries that a block of the long-query kernel takes at once."""

SHORT_ROWS, SHORT_KEYS, SHORT_WARPS = 16, 16, 4
"""A warp of the short-query kernel takes this many rows and keys at once."""

SHORT_MOST_TILES = 32
"""A warp keeps the tiles that it must visit in one word."""

PART_EXTRA = 4
"""Floats after a partial result's values: its maximum, its sum, and padding."""

COUNTER_BYTES = 16
"""Scratch holds the work counter, then the tiles' states, then bits or partial results."""

_SWEEP_BYTES = 24 << 20
_FEW_STEPS = 16
"""For a block with no more work than this, skipping and balancing cost more than they save."""


class Strides(NamedTuple):
    batch: Wide
    head: Wide
    row: Wide


class Problem(NamedTuple):
    batch: int
    heads: int
    group: int
    """Query heads for each key head."""
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    causal: int
    query: Strides
    key: Strides
    value: Strides
    out: Strides


class Grid(NamedTuple):
    """A mask's table of tile states. A size is 1 where the mask is broadcast."""

    batches: int
    heads: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.batches * self.heads * self.rows * self.columns


class DenseLayout(NamedTuple):
    """A mask tensor. A stride is 0 where it is broadcast."""

    grid: Grid
    queries: int
    strides: Strides
    key_stride: Wide


class ListLayout(NamedTuple):
    """One of a `BlockMask`'s two pairs of tensors: counts, and indices."""

    counts: Strides
    indices: Strides
    index_stride: Wide
    room: int
    """The most indices in a row; 0 if the pair is absent."""


class BlockLayout(NamedTuple):
    grid: Grid
    row_bits: int
    column_bits: int
    """A block is 2 to these powers of queries and of keys."""
    partial: ListLayout
    full: ListLayout


class Plan(NamedTuple):
    blocks: int
    prepares: int
    """Long queries: whether a launch before sorts the mask's tiles and zeroes the work counter."""
    sweep: int
    """Long queries: heads that are worked on together, so that their keys stay in L2."""
    splits: int
    """Short queries: blocks that share a row's keys."""
    tile_bits: int
    """Short queries: 2 to this power covers a warp's tiles."""
    data_offset: Wide
    scratch_bytes: Wide


def key_tile(spec: Spec) -> int:
    """Keys that the long-query kernel takes at once. Wide heads or masks leave fewer registers."""
    rung = dict(spec.rung)
    return 128 if int(rung["width"]) <= 128 and rung["mask"] != "float32" else 64


def dense_layout(scores: Sequence[int], strides: Sequence[int], spec: Spec) -> DenseLayout:
    """For a mask that has been expanded to the scores' shape."""
    strides = [stride if size > 1 else 0 for size, stride in zip(scores, strides, strict=True)]
    batches, heads, queries = (scores[i] if strides[i] else 1 for i in range(3))
    grid = Grid(batches, heads, ceil_div(queries, QUERY_TILE), ceil_div(scores[3], key_tile(spec)))
    return DenseLayout(grid, queries, Strides(*strides[:3]), strides[3])


def dense_scratch(layout: DenseLayout, spec: Spec) -> tuple[int, int]:
    """The bytes of a dense mask's states, and of its bits."""
    rung, grid = dict(spec.rung), layout.grid
    if rung["family"] == "short":
        return 0, 0
    row_bytes = grid.columns * key_tile(spec) // 8 if rung["mask"] == "bool" else 0
    return grid.size, grid.batches * grid.heads * layout.queries * row_bytes


def long_plan(problem: Problem, mask: str, state_bytes: int, bit_bytes: int, gpu: Gpu) -> Plan:
    heads = problem.batch * problem.heads
    key_heads = heads // problem.group
    bytes_a_head = 2 * problem.kv_len * (problem.head_dim + problem.value_dim)
    sweeps = ceil_div(key_heads, max(_SWEEP_BYTES // bytes_a_head, 1))
    sweep = ceil_div(key_heads, sweeps) * problem.group
    query_tiles = heads * ceil_div(problem.q_len, QUERY_TILE)
    blocks = min(query_tiles, gpu.multiprocessors)
    steps = ceil_div(query_tiles, blocks) * ceil_div(problem.kv_len, 128)
    if mask == "none":
        prepares = problem.causal and query_tiles > blocks and steps > _FEW_STEPS
    else:
        prepares = mask in ("bool", "blocks") or steps > _FEW_STEPS
    offset = COUNTER_BYTES + round_up(state_bytes, 16)
    return Plan(blocks, int(prepares), sweep, 1, 0, offset, offset + bit_bytes if prepares else 0)


def short_plan(problem: Problem, mask: str, width: int, state_bytes: int, gpu: Gpu) -> Plan:
    rows = problem.group * problem.q_len
    teams = problem.batch * (problem.heads // problem.group) * ceil_div(rows, SHORT_ROWS)
    steps = ceil_div(problem.kv_len, SHORT_KEYS * SHORT_WARPS)
    # Two blocks fill a multiprocessor, and a second wave evens out a batch's different lengths.
    uneven = problem.batch > 1 and mask != "none"
    filling = min(gpu.multiprocessors * (4 if uneven else 2) // teams, steps // 4)
    # Idle multiprocessors are worth even tiny shares, if those make up for the merging launch.
    spreading = min(gpu.multiprocessors // teams, steps) if steps > 4 else 1
    splits = max(filling, spreading, ceil_div(steps, SHORT_MOST_TILES))

    tile_bits = (ceil_div(steps, splits) - 1).bit_length()
    parts = problem.batch * problem.heads * problem.q_len * splits if splits > 1 else 0
    offset = COUNTER_BYTES + round_up(state_bytes, 16) if state_bytes else 0
    scratch_bytes = offset + parts * 4 * (width + PART_EXTRA)
    return Plan(teams * splits, 0, 0, splits, tile_bits, offset, scratch_bytes)
