"""Gives each side of each job a process, and has the processes take turns on the GPU."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from typing import Any

import measure
from catalogue import JOBS
from job import TOY

_FEWEST_TURNS, _MOST_TURNS, _SECONDS_A_PROCESS = (1, 1, 0) if TOY else (7, 35, 1)

Reports = dict[str, dict[str, Any]]
"""What was measured of each side of a job."""
Processes = list[tuple[str, ProcessPoolExecutor]]
"""A job's processes, each with its side."""

# Importing these takes longer than most measurements, so every process is forked from a server
# that has done it. With this variable set, asking whether there is a GPU does not start CUDA,
# which could not be used after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["transformers.modeling_utils"])


def run_group(sides: dict[str, list[str]], profile: bool) -> Iterator[tuple[str, Reports]]:
    """Measures the named sides of some jobs. Nothing else runs while a side is being timed.

    A side that is named more than once gets that many processes, whose times are pooled.
    """
    with ExitStack() as stack:
        jobs = {
            name: [(side, stack.enter_context(ProcessPoolExecutor(1, _CONTEXT))) for side in each]
            for name, each in sides.items()
        }
        every = [(name, side, each) for name, job in jobs.items() for side, each in job]
        _finish(each.submit(measure.start, name, side) for name, side, each in every)
        _finish(each.submit(measure.warm_up) for name, _, each in every if not JOBS[name].is_large)
        for name, job in jobs.items():
            yield name, (_one_by_one if JOBS[name].is_large else _in_turns)(job, profile)


def _finish(calls: Iterable[Future[None]]) -> None:
    for each in as_completed(calls):
        each.result()


def _in_turns(job: Processes, profile: bool) -> Reports:
    """Taking turns lets a drift in the host's speed reach all sides alike."""
    times: dict[str, list[float]] = {side: [] for side, _ in job}
    deadline = time.monotonic() + _SECONDS_A_PROCESS * len(job)
    for turn in range(_MOST_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > deadline:
            break
        for side, process in job:
            times[side] += process.submit(measure.take_turn).result()
    reports = {}
    for side, process in job:
        reports[side] = process.submit(measure.report, profile).result()
        reports[side]["ms"] = statistics.median(times[side])
        process.shutdown()
    return reports


def _one_by_one(job: Processes, profile: bool) -> Reports:
    reports: Reports = {}
    for side, process in job:
        process.submit(measure.warm_up).result()
        reports |= _in_turns([(side, process)], profile)
    return reports
