"""Runs PyTorch's profiler over some steps, and gives its events as plain data."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from dsl_kernels.cli.compare.gpu_time import OPTIMIZER, DeviceEvent, Hooked, HostEvent
from dsl_kernels.cli.summary import MootReasons
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.reporting.stats import Stats


class Profiler:
    def __init__(self) -> None:
        self.host: list[HostEvent] = []
        self.device: list[DeviceEvent] = []
        self._running: profile | None = None
        self._gpu: int | None = None
        self._thread: threading.Thread | None = None
        self._is_too_late = False
        self._blocks = ExitStack()

    def start(self, gpu: int | None) -> None:
        """Does nothing beside the script's own profiler, nor in a backward pass.

        A profiler belongs to its thread's state, which a backward pass puts back as it ends.
        """
        if self._is_too_late or compat.look_up(compat.IS_PROFILING) or compat.graph_task_id() != -1:
            return
        self._gpu, self._thread = gpu, threading.current_thread()
        self._drain()
        on_gpu = [] if gpu is None else [ProfilerActivity.CUDA]
        running = profile(activities=[ProfilerActivity.CPU, *on_gpu])
        with warnings.catch_warnings():  # It warns about cycles, of which we have only one.
            warnings.simplefilter("ignore")
            running.start()
        self._running = running

    def stop(self) -> None:
        results = self._end()
        # The profiler's own tree of events is slow to build for a long `generate`.
        for each in results.events() if results else ():
            if not each.is_hidden_event():
                self._read(each)

    def give_way(self) -> None:
        """A profiler is being made. Only one can run at a time, so ours must be the first."""
        self._is_too_late = True
        self._end()

    def begin_optimizer(self) -> None:
        """PyTorch's own block is still open when we stop, and some releases then drop it."""
        if self._running:
            self._blocks.enter_context(record_function(OPTIMIZER))

    def end_optimizer(self) -> None:
        self._blocks.close()

    def _end(self) -> Any:
        running, self._running = self._running, None
        if not running or self._thread is not threading.current_thread():
            return None
        self._drain()
        with torch.cuda.device(-1 if self._gpu is None else self._gpu):  # It waits for this one.
            running.stop()
        return running.profiler and running.profiler.kineto_results

    def _drain(self) -> None:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)

    def _read(self, event: Any) -> None:
        name, start, end = event.name(), event.start_ns(), event.end_ns()
        is_block, launcher = event.is_user_annotation(), event.linked_correlation_id()
        if event.device_type() == DeviceType.CUDA:
            if not is_block:  # A block's span is drawn on the GPU too.
                self.device.append(DeviceEvent(name, start, end, event.device_index(), launcher))
        # The driver's calls are host events too, with ids from another count.
        elif (is_block or "::" in name) and not launcher:
            numbers = event.start_thread_id(), event.correlation_id()
            node = event.sequence_nr(), event.fwd_thread_id()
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
