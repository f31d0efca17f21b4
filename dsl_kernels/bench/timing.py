"""Device and host time of a call."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsl_kernels.bench.tuning.measurements import Times
from dsl_kernels.runtime import compat

Arguments = tuple[Any, ...]

_FEWEST_CALLS, _MOST_CALLS = 8, 16
_SLOW_CALL_US = 25_000
_LONGEST_REST = 0.3
_CYCLES_TO_QUEUE = 150_000
_CYCLES_PER_US = 2000
# Caps the delay in `burst`. A call that synchronizes with the GPU would outlast any delay.
_LONGEST_HOLD_US = 2000


def rotation(make: Callable[[], Arguments], most: int = _MOST_CALLS) -> list[Arguments]:
    """Enough sets of arguments to overflow the L2 cache, but no more than `most`."""
    sets = [make()]
    size = sum(each.nbytes for each in sets[0] if isinstance(each, torch.Tensor))
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = min(math.ceil(3 * cache / max(size, 1)), most)
    return sets + [make() for _ in range(count - 1)]


def device_us(function: Callable[..., Any], sets: Sequence[Arguments], replays: int = 7) -> float:
    """Device microseconds per call, in the median replay of a CUDA graph cycling over `sets`."""
    is_slow = _replayed_us(function, sets, calls=1, replays=1) > _SLOW_CALL_US
    return _replayed_us(function, sets, 1 if is_slow else max(len(sets), _FEWEST_CALLS), replays)


def _replayed_us(
    function: Callable[..., Any], sets: Sequence[Arguments], calls: int, replays: int
) -> float:
    graph, side = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        function(*sets[0])
        graph.capture_begin()
        try:
            for arguments in itertools.islice(itertools.cycle(sets), calls):
                function(*arguments)
        finally:
            graph.capture_end()
        # Stall the GPU until every replay is queued, so a slow host cannot add gaps to the timing.
        compat.cuda_sleep(_CYCLES_TO_QUEUE * len(events))
        for event in events:
            graph.replay()
            event.record()
    side.synchronize()
    # A card at its power limit throttles. The pause keeps one timing from slowing the next.
    time.sleep(min(events[0].elapsed_time(events[-1]) / 1000, _LONGEST_REST))
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return 1000 * milliseconds / calls


def host_us(function: Callable[..., Any], arguments: Arguments, calls: int = 50) -> float:
    """Microseconds that an eager call keeps the host busy, in the median of short bursts."""
    bursts = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        bursts.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(bursts) / calls


def burst(
    function: Callable[..., Any], sets: Sequence[Arguments], calls: int, host_guess_us: float
) -> Times:
    """An eager call's device and host time, at a tenth of the cost of `device_us` and `host_us`.

    The GPU is held back while the host queues the calls, so neither waits for the other.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    compat.cuda_sleep(int(_CYCLES_PER_US * (1.5 * calls * host_guess_us + 50)))
    start.record()
    host = on_host(function, sets, calls)
    end.record()
    was_held_back = not start.query()
    end.synchronize()
    if not was_held_back and host_guess_us < _LONGEST_HOLD_US:
        return burst(function, sets, calls, 2 * max(host, host_guess_us))
    return Times(1000 * start.elapsed_time(end) / calls, host)


def on_host(function: Callable[..., Any], sets: Sequence[Arguments], calls: int) -> float:
    """Microseconds that the median call takes to return."""
    moments = [time.perf_counter()]
    for arguments in itertools.islice(itertools.cycle(sets), calls):
        function(*arguments)
        moments.append(time.perf_counter())
    return 1e6 * statistics.median_low(b - a for a, b in itertools.pairwise(moments))


_side_stream = functools.cache(torch.cuda.Stream)
