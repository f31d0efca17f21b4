"""Measures one side of one job. These functions run in a process that does nothing else."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from catalogue import JOBS
from job import DEVICE, ENABLED, FUSED, TOY, Job

_MOST_RUNS_A_TURN, _MS_A_TURN = (1, 0) if TOY else (7, 100)
_LISTED_KERNELS = 12

_build: Callable[[], Job]
_job: Job
_is_ours: bool


def start(name: str, side: str) -> None:
    """Does the set-up that takes little of the GPU's memory."""
    global _build, _is_ours
    _build = partial(JOBS[name].build, side)
    transformers.logging.set_verbosity_error()
    torch.empty(1, device=DEVICE)
    if _is_ours := side in (ENABLED, FUSED):
        from dsl_kernels import cutedsl
        from dsl_kernels.runtime.native import supply

        if not TOY:  # A job that ran for longer, or was prewarmed, would have the native hook.
            supply.prewarm()
        cutedsl.enable()


def warm_up() -> None:
    """Builds the job and runs it once, which compiles whatever it needs."""
    global _job
    torch.manual_seed(0)
    with DEVICE:
        _job = _build()
    _milliseconds(_job.run)
    if not TOY:
        torch.cuda.reset_peak_memory_stats()


def take_turn() -> list[float]:
    """Times a few runs. Every side uses the same core, since a host's cores differ in speed."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    times = [_milliseconds(_job.run)]
    while len(times) < _MOST_RUNS_A_TURN and sum(times) < _MS_A_TURN:
        times.append(_milliseconds(_job.run))
    os.sched_setaffinity(0, cores)
    return times


def report(profile: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"title": _job.title}
    if not TOY:
        found["gib"] = torch.cuda.max_memory_allocated() / 2**30
    if profile and _is_ours:
        found["declined"] = sys.modules["dsl_kernels"].cutedsl.stats()["reasons"]
    if profile and not TOY:
        found["kernels"] = _longest_kernels(_job.run)
    if _job.error:
        found["error"] = _job.error()
    torch.cuda.empty_cache()
    assert _is_ours or "dsl_kernels" not in sys.modules
    return found


def _milliseconds(run: Callable[[], Any]) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def _longest_kernels(run: Callable[[], Any]) -> dict[str, float]:
    """By name, the milliseconds of device time that one run spends in each."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        _milliseconds(run)
    events = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    return {each.key: each.self_device_time_total / 1000 for each in events[:_LISTED_KERNELS]}
