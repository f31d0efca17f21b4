"""What the cumulative sum's kernels take."""

from typing import NamedTuple

THREADS = 256
RUNS = 4
"""A thread holds so many runs of neighbouring elements. A run is what one access can move."""


class Plan(NamedTuple):
    """A block's threads count through columns fastest, then through slices, then through groups.

    Each column of each group is a row to sum, and the slices share out its elements. Columns are
    rows that lie side by side in memory.
    """

    column_bits: int
    slice_bits: int
    row_blocks: int
    """How many blocks it takes to cover the rows."""
    chunks: int
    """Among how many blocks each row is split. With more than one, a launch first sums each."""
    chunk_size: int
