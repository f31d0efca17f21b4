"""Runs PyTorch's profiler over some steps, and gives its events as plain data."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from dsl_kernels.cli.compare.gpu_time import DeviceEvent, Hooked, HostEvent
from dsl_kernels.cli.summary import MootReasons
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting.stats import Stats

_IS_PROFILING = "torch.autograd.profiler._is_profiler_enabled"


class Profiler:
    def __init__(self) -> None:
        self.host: list[HostEvent] = []
        self.device: list[DeviceEvent] = []
        self._running: profile | None = None

    def start(self) -> None:
        """Does nothing while the script runs a profiler of its own."""
        if compat.look_up(_IS_PROFILING):
            return
        is_on_gpu = torch.cuda.is_initialized()
        if is_on_gpu:
            torch.cuda.synchronize()  # What is queued belongs to earlier steps.
        self._running = profile(use_device="cuda" if is_on_gpu else None, use_kineto=True)
        self._running.__enter__()

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.__exit__(None, None, None)  # It waits for the GPU.
            # Building the profiler's own tree of events takes minutes for a long `generate`.
            self._read(running.kineto_results.events() if running.kineto_results else ())

    def _read(self, events: Iterable[Any]) -> None:
        for each in events:
            name, start, end = each.name(), each.start_ns(), each.end_ns()
            if each.device_type() == DeviceType.CUDA:
                if not each.is_user_annotation():  # A block's span is drawn on the GPU too.
                    launcher = each.linked_correlation_id()
                    self.device.append(DeviceEvent(name, start, end, each.device_index(), launcher))
            # The driver's calls are host events too, with ids from another count.
            elif ("::" in name or each.is_user_annotation()) and not each.linked_correlation_id():
                end = end if end > start else sys.maxsize  # It was open when the profiler stopped.
                numbers = each.start_thread_id(), each.correlation_id()
                node = each.sequence_nr(), each.fwd_thread_id()
                self.host.append(HostEvent(name, start, end, *numbers, *node))


def hooked(ops: Iterable[Op], stats: Stats, moot: MootReasons) -> Mapping[str, Hooked]:
    """For each aten op that we override, the commonest reason for which stock kept a call."""
    found: dict[str, Hooked] = {}
    for op in ops:
        name = op.public_name
        if reasons := Counter(stats["reasons"].get(name)):
            [(why, _)] = reasons.most_common(1)
        elif name in stats["calls"]:
            why = f"it is a part of our {name}"
        else:
            continue
        entry = Hooked(why, why in moot.get(name, ()), op.backward is not None)
        found |= {overload.partition(".")[0]: entry for overload in op.overrides}
    return found
