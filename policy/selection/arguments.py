"""What the kernels that select a row's k-th key take."""

from typing import NamedTuple

from dsl_kernels.policy.histogram import BINS_PER_THREAD

SPLIT_THREADS = 512
SPLIT_BINS = SPLIT_THREADS * BINS_PER_THREAD
ROUND_WORDS = SPLIT_BINS + 4
"""Scratch words per round, for a row split among blocks: the histogram bins, and a NaN count."""

KTH, MEDIAN, NANMEDIAN = range(3)


class SelectionPlan(NamedTuple):
    statistic: int
    """`KTH`, `MEDIAN` or `NANMEDIAN`."""
    k: int
    """For `KTH`. It counts from 1."""
    rounds: int
    """The rounds of radix selection needed to determine every bit of a key."""
    threads: int
    chunks: int
    """Blocks per row, or 0 where a single block does all rounds in one launch."""
    chunk_size: int
