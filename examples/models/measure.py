"""Measures one side of one job in this process, and prints that as JSON.

python examples/models/measure.py JOB SIDE
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from catalogue import JOBS
from job import DEVICE, ENABLED, FUSED, TOY

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = (1, 1, 0) if TOY else (7, 41, 1)
_LISTED_KERNELS = 8


def measure(name: str, side: str) -> dict[str, Any]:
    if is_ours := side in (ENABLED, FUSED):
        from dsl_kernels import cutedsl

        _build_native_hook()
        cutedsl.enable()
    torch.manual_seed(0)
    with DEVICE:
        job = JOBS[name].build(side)

    first = _milliseconds(job.run)
    if not TOY:
        torch.cuda.reset_peak_memory_stats()
    times, deadline = [], time.monotonic() + _SECONDS
    while len(times) < (_MOST_RUNS if time.monotonic() < deadline else _FEWEST_RUNS):
        times.append(_milliseconds(job.run))
    report = {"title": job.title, "ms": statistics.median(times), "first_s": first / 1000}
    if not TOY:
        report["gib"] = torch.cuda.max_memory_allocated() / 2**30
        report["kernels"] = _longest_kernels(job.run)
    if is_ours:
        report["declined"] = cutedsl.stats()["reasons"]
    if job.error:
        report["error"] = job.error()
    assert is_ours or "dsl_kernels" not in sys.modules
    return report


def _build_native_hook() -> None:
    """A job that ran for longer would have it by now, as would one that was prewarmed."""
    from dsl_kernels.runtime.native import supply

    if not TOY:
        supply.prewarm()


def _milliseconds(run: Callable[[], Any]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def _longest_kernels(run: Callable[[], Any]) -> dict[str, float]:
    """By name, the milliseconds of device time that one run spends in each."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _milliseconds(run)
    events = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    return {each.key: each.self_device_time_total / 1000 for each in events[:_LISTED_KERNELS]}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print(json.dumps(measure(*sys.argv[1:])))
