"""What the cumulative sum's kernels take."""

from typing import NamedTuple

THREADS = 256
RUNS = 4
"""Runs per thread. A run is the consecutive elements that one vector access moves."""


class ScanPlan(NamedTuple):
    """How threads map to rows. A thread's index splits into (group, slice, column) bit fields.

    The column is the lowest field. Each (group, column) pair scans one row, whose elements are
    divided among the slices. Columns are rows that lie side by side in memory.
    """

    column_bits: int
    slice_bits: int
    row_blocks: int
    """How many blocks it takes to cover the rows."""
    chunks: int
    """Blocks per row. If there are several, an earlier launch sums each block's chunk."""
    chunk_size: int
