"""The shared memory of a block's histogram, which top-k and the order statistics select with."""

MOST_THREADS = 1024
BINS_PER_THREAD = 4
HEADER_WORDS = 104


def shared_bytes(threads: int) -> int:
    return 4 * (HEADER_WORDS + BINS_PER_THREAD * threads)
