"""What the kernels that add slices at indices take."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

THREADS = 256
SEGMENT_WORDS = 4


class Slices(NamedTuple):
    """A tensor seen as batches of slices, whose elements are adjacent. Strides count elements."""

    batch_stride: Wide
    slice_stride: Wide


class Problem(NamedTuple):
    terms: int
    """The number of indices, which is also the number of slices in the source."""
    slices: int
    """The number of slices in the result."""
    batches: int
    width: int
    """The elements in a slice of one batch."""
    base: Slices
    source: Slices
    out: Slices
    alpha: float
    takes_mean: int
    """Whether to divide each sum by the number of its terms."""


class Indices(NamedTuple):
    step: Wide
    is_wide: int
    """Whether the indices are int64 rather than int32."""
    padding: Wide
    """An index whose slices are left out, or -1."""
    wraps: int
    """Whether a negative index counts from the end."""


class ScatterPlan(NamedTuple):
    items: int
    """How many segments are listed. A segment is a run of equal indices, once they are sorted."""
    item_stride: int
    """A thread takes one of the first `item_stride` items, and each that lies that far on."""
    by_position: int
    """Whether there is an item for each index, and not for each slice of the result."""
    piece_bits: int
    """log2 of the terms in a piece. Long segments are first summed piece by piece."""
    levels: int
    positions_offset: Wide
    keys_offset: Wide
    sorted_keys_offset: Wide
    segments_offset: Wide
    sorting_offset: Wide
    """The offsets are in bytes into scratch memory, which starts with the pieces' sums."""
