"""How a selection is launched. It uses only integers, so that the native hook can repeat it."""

from __future__ import annotations

from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.histogram import BINS_PER_THREAD
from dsl_kernels.policy.selection.arguments import ROUND_WORDS, SPLIT_THREADS, SelectionPlan
from dsl_kernels.policy.sizes import ceil_div, next_power_of_two, round_up

_SWEEP_BYTES = SPLIT_THREADS * 64
"""The bytes that a block reads with one round of loads in flight."""
_WORTH_SPLITTING = 8 * _SWEEP_BYTES


def plan(statistic: int, k: int, rows: int, n: int, item_size: int, gpu: Gpu) -> SelectionPlan:
    """Splits rows among blocks only if they are long, and there are fewer rows than SMs."""
    if rows < gpu.multiprocessors and n * item_size >= _WORTH_SPLITTING:
        return split(statistic, k, rows, n, item_size, gpu)
    # Smaller blocks let an SM overlap more rows, if there are that many.
    per_thread = 32 if rows >= 4 * gpu.multiprocessors else 16
    threads = min(max(next_power_of_two(ceil_div(n, per_thread)), 32), SPLIT_THREADS)
    return SelectionPlan(statistic, k, _rounds(item_size, threads), threads, 0, 0)


def split(statistic: int, k: int, rows: int, n: int, item_size: int, gpu: Gpu) -> SelectionPlan:
    wanted = max(2 * gpu.multiprocessors // rows, 1)
    size = round_up(ceil_div(n, wanted), _SWEEP_BYTES // 4 // item_size)
    rounds = _rounds(item_size, SPLIT_THREADS)
    return SelectionPlan(statistic, k, rounds, SPLIT_THREADS, ceil_div(n, size), size)


def scratch_words(rows: int, chosen: SelectionPlan) -> int:
    return rows * chosen.rounds * ROUND_WORDS if chosen.chunks else 0


def _rounds(item_size: int, threads: int) -> int:
    return ceil_div(8 * item_size, (threads * BINS_PER_THREAD).bit_length() - 1)
