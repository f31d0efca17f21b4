"""What the kernels that select a row's k-th key take."""

from typing import NamedTuple

from dsl_kernels.policy.histogram import BINS_PER_THREAD

SPLIT_THREADS = 512
SPLIT_BINS = SPLIT_THREADS * BINS_PER_THREAD
ROUND_WORDS = SPLIT_BINS + 4
"""What a row that is split among blocks keeps of each round: the bins, and a count of NaNs."""

KTH, MEDIAN, NANMEDIAN = range(3)


class Plan(NamedTuple):
    statistic: int
    """One of the three above."""
    k: int
    """For `KTH`. It counts from 1."""
    rounds: int
    """As many as it takes to settle every bit of a key."""
    threads: int
    chunks: int
    """Among how many blocks a row is split, or 0 where one block does all rounds in one launch."""
    chunk_size: int
