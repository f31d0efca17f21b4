"""What the kernels that add slices at indices take."""

from typing import NamedTuple

from dsl_kernels.policy.sizes import Wide

THREADS = 256
ITEMS_PER_THREAD = 4
SEGMENT_WORDS = 4


class Slices(NamedTuple):
    """A tensor seen as batches of slices, whose elements are adjacent. Strides count elements."""

    batch_stride: Wide
    slice_stride: Wide


class Problem(NamedTuple):
    terms: int
    """How many indices there are, and slices in the source."""
    slices: int
    """How many the result has."""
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
    """Whether they are int64, and not int32."""
    padding: Wide
    """An index whose slices are left out, or -1."""
    wraps: int
    """Whether a negative index counts from the end."""


class Plan(NamedTuple):
    items: int
    """How many segments are listed."""
    by_position: int
    """Whether there is an item for each index, and not for each slice of the result."""
    piece_bits: int
    """A piece is 2 to this power of indices, in sorted order."""
    positions_offset: Wide
    keys_offset: Wide
    sorted_keys_offset: Wide
    segments_offset: Wide
    sorting_offset: Wide
    """In bytes. The scratch memory starts with the pieces' sums."""
