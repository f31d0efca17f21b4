"""What the kernels of a decoding step's attention take. Strides count elements."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

KEYS = 16
"""The keys in a tile, which one warp attends to at a time."""
ROWS = 16
"""The most query heads that share one pass over a key head."""
MOST_WARPS, MOST_STAGES = 8, 3
PART_EXTRA = 4
"""The floats that follow a partial result's values: its maximum, its sum, and padding."""


class Source(NamedTuple):
    """The new token's q, k or v."""

    address: Wide
    batch_stride: Wide
    head_stride: Wide


class PerSequence(NamedTuple):
    """A mask or a table, with a contiguous row for each sequence. An absent one's address is 0."""

    address: Wide
    batch_stride: Wide


class Cache(NamedTuple):
    keys: Wide
    values: Wide
    slot: Wide
    capacity: int
    is_settled: int


class Norm(NamedTuple):
    is_applied: int
    q_weight: Wide
    k_weight: Wide
    eps: float
    weight_offset: float


class Rotation(NamedTuple):
    pairs: int
    """How many pairs of a head's elements are rotated."""
    interleaved: int
    per_pair: int
    cos: PerSequence
    sin: PerSequence


class Plan(NamedTuple):
    """The team that serves one key head of one sequence: clusters of blocks of warps."""

    clusters: int
    """With more than one, a second kernel merges their results."""
    block_bits: int
    """log2 of the blocks in a cluster."""
    warps: int
    stages: int
    """How many tiles each warp holds in shared memory."""


class Call(NamedTuple):
    batch: int
    key_heads: int
    group: int
    """The query heads for each key head."""
    scale: float
    q: Source
    k: Source
    v: Source
    cache: Cache
    mask: PerSequence
    norm: Norm
    rotation: Rotation
    out: Wide
    scratch: Wide
    """Each query head's partial result from each cluster, if there are several."""
    plan: Plan
