"""The arguments that attention's kernels take, and the tile sizes that they are compiled with.

The host fills these tuples with Python numbers, and a kernel sees the same fields as DSL values.
Kernels import this module and no other part of the policy, so tuning a plan recompiles nothing.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from dsl_kernels.policy.sizes import Wide
from dsl_kernels.policy.spec import Spec

QUERY_TILE = 128
"""Queries that a block of the long-query kernel takes at once."""

BACKWARD_QUERY_TILE = 64
"""Queries that a block of the backward kernel takes at once."""

BACKWARD_BIT_BYTES = 1024
"""Bytes per tile of a bit-packed boolean mask: one word per thread that computes its scores."""

RUN = 16
"""How many consecutive keys or queries a thread reads from a mask at once."""

SHORT_ROWS, SHORT_KEYS, SHORT_WARPS = 16, 16, 4
"""The short-query kernel's rows and keys per warp tile, and its most warps per block."""

SHORT_MOST_TILES = 32
"""The most key tiles per warp, which tracks the tiles to visit as the bits of a 32-bit word."""

PART_EXTRA = 4
"""Extra floats per row of a split-KV partial result: the row maximum, the row sum, and padding."""

WINDOW = 64
"""The most queries, and the most keys, that the window kernels take."""

WINDOW_BLOCKS = {32: 4, 64: 3}
"""Resident blocks per SM of the forward window kernel, by padded head size."""

COUNTER_BYTES = 16
"""The scratch header: two work counters and two norms. The mask's tile states follow it."""

DROPOUT_LEVELS = 1 << 15
"""Each score draws a random integer below this, and is dropped if the draw is under a threshold."""

PHILOX_ROUNDS, PHILOX_MULTIPLIER, PHILOX_STEP = 7, 0xD256D193, 0x9E3779B9


class Rung(NamedTuple):
    """What a spec fixes, apart from the dtype and FlexAttention's functions."""

    family: str
    """"long" or "short" for the forward pass, "backward" after either, or "window" for both."""
    width: int
    """The padded head size. Smaller heads are padded with zeros."""
    mask: str
    """"none", "bool", "blocks", or the dtype of an additive mask."""
    dropout: bool = False
    gradients: str = ""
    """Which of "q", "k" and "v" the backward computes."""
    mask_gradient: str = ""
    """If an additive mask needs a gradient: "full" if it has the scores' shape, else "summed"."""
    odd_blocks: bool = False
    """Whether a block mask's block size is not a multiple of `RUN`."""

    @classmethod
    def of(cls, spec: Spec) -> Rung:
        fields: dict[str, Any] = {name: value for name, value in spec.rung if name in cls._fields}
        return cls(fields.pop("family", "backward"), **fields)

    @property
    def is_backward(self) -> bool:
        return self.family == "backward"

    @property
    def is_additive(self) -> bool:
        return self.mask not in ("none", "bool", "blocks")

    @property
    def query_tile(self) -> int:
        return BACKWARD_QUERY_TILE if self.is_backward else QUERY_TILE

    @property
    def key_tile(self) -> int:
        """Keys that a block takes at once. Wide heads and float32 masks leave fewer registers."""
        return 128 if self.width <= 128 and (self.is_backward or self.mask != "float32") else 64


class RowStrides(NamedTuple):
    """The batch, head and row strides of a 4-D tensor."""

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
    query: RowStrides
    key: RowStrides
    value: RowStrides
    out: RowStrides


class Grid(NamedTuple):
    """The shape of a mask's table of tile states. A size is 1 where the mask is broadcast."""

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
    strides: RowStrides
    key_stride: Wide


class DenseArguments(NamedTuple):
    address: Wide
    layout: DenseLayout


class GatherAxis(NamedTuple):
    size: int
    source_stride: Wide
    copy_stride: Wide


class Gather(NamedTuple):
    """How to copy a mask that is strided along the keys. Axes are sorted by `source_stride`."""

    source: Wide
    """The mask's address, or 0 if there is nothing to copy."""
    key_stride: Wide
    inner: GatherAxis
    middle: GatherAxis
    outer: GatherAxis


NO_GATHER = Gather(0, 0, *[GatherAxis(0, 0, 0)] * 3)


class AdditiveArguments(NamedTuple):
    """If the mask is gathered, `address` and `layout` describe the contiguous copy."""

    address: Wide
    layout: DenseLayout
    gather: Gather


class ListLayout(NamedTuple):
    """One of a `BlockMask`'s two pairs of tensors: counts, and indices."""

    counts: RowStrides
    indices: RowStrides
    index_stride: Wide
    room: int
    """The most indices in a row; 0 if the pair is absent."""


class Divisor(NamedTuple):
    """`n // divisor` is `2 * n * multiplier >> 32 >> shift`."""

    multiplier: Wide
    shift: int


class BlockLayout(NamedTuple):
    grid: Grid
    height: Divisor
    width: Divisor
    """The queries (`height`) and the keys (`width`) in one block of the mask."""
    partial: ListLayout
    full: ListLayout


class BlockArguments(NamedTuple):
    """The first four fields are addresses."""

    partial_counts: Wide
    partial_indices: Wide
    full_counts: Wide
    full_indices: Wide
    layout: BlockLayout
    captured: Any
    """The arguments of the mask function."""


class DropoutArguments(NamedTuple):
    seed: Wide
    """The address of 64 random bits."""
    threshold: int
    gain: float
    """What a kept probability is multiplied by."""


NO_DROPOUT = DropoutArguments(0, 0, 1.0)


class ForwardPlan(NamedTuple):
    blocks: int
    prepares: int
    """Long queries: whether a pre-pass classifies the mask's tiles and zeroes the work counter."""
    section: int
    """Long queries: how many heads are scheduled together, so that their K and V stay in L2."""
    splits: int
    """Short queries: how many blocks a row's keys are split among (split-KV)."""
    tile_bits: int
    """Short queries: log2 of the key tiles per warp, rounded up."""
    warps: int
    """Short queries: the warps per block. They divide the block's keys among them."""
    data_offset: Wide
    """Where in scratch the mask's data, or the partial results, start."""
    scratch_bytes: Wide


class Call(NamedTuple):
    """The arguments of one forward launch. The first seven fields are addresses."""

    query: Wide
    key: Wide
    value: Wide
    out: Wide
    lse: Wide
    """Each row's log-sum-exp, or 0 where that is not wanted."""
    statistics: Wide
    """Saved for the backward: each row's maximum score, and its LSE minus that maximum. Or 0."""
    scratch: Wide
    scale: float
    problem: Problem
    plan: ForwardPlan
    dropout: DropoutArguments
    mask: Any
    """The arguments of the rung's kind of mask."""
    captured: Any
    """The arguments of the score function."""
