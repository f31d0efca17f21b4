"""The timed steps of one source.

No step waits for the GPU. Its ends are events in the GPU's stream, which are read afterwards, so
the host runs ahead just as it does in the script alone.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cli.compare import memory, messages
from dsl_kernels.cli.compare.messages import WARM_UP, Source, Step
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.reporting import stats

_ENOUGH = (1000, 0.0), (20, 2.0), (3, 30.0)
"""Any one of these numbers of steps is enough, once it has taken that many seconds."""


def compiles() -> Hashable:
    """A value that changes whenever a kernel or a graph is compiled."""
    return len(stats.compile_seconds), stats.failures.count, len(compat.compiled_code())


class Series:
    """One source's steps. A step of `generate` is a call, and any other lasts until the next."""

    def __init__(self, source: Source, rank: int, state: Iterable[Tensor]) -> None:
        self.source, self.rank, self.is_periodic = source, rank, source.kind != "generate"
        self.outputs: list[Tensor] = []
        self.last_call = 0
        self.full_since: float | None = None
        self.threads = set[int]()
        self.gpu = next((each.device.index for each in state if each.is_cuda), None)
        if self.gpu is None:
            self.gpu = memory.fullest_gpu()
        self._steps: list[tuple[Any, Any, int, bool]] = []
        self._warm_since = 0.0
        self.begin()

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def is_usable(self) -> bool:
        """Nothing marks the start of a periodic source's first step."""
        return len(self) > self.is_periodic

    def begin(self) -> None:
        self._start, self._compiles = self._mark(), compiles()

    def end(self, tokens: int) -> None:
        end, compiled = self._mark(), compiles()
        self._steps.append((self._start, end, tokens, compiled != self._compiles))
        self._start, self._compiles = end, compiled
        self.threads.add(threading.get_native_id())
        if len(self) <= WARM_UP:
            self._warm_since = time.monotonic()

    def has_enough(self, wanted: int | None) -> bool:
        spare = 0 if self.gpu is None else messages.profiled_steps(self.source.kind)
        timed, seconds = len(self) - WARM_UP - spare, time.monotonic() - self._warm_since
        return any(timed >= n and seconds >= s for n, s in ([(wanted, 0)] if wanted else _ENOUGH))

    def steps(self) -> list[Step]:
        return [
            Step(self._between(a, b), tokens, compiled) for a, b, tokens, compiled in self._steps
        ]

    def _mark(self) -> Any:
        if self.gpu is None:
            return time.perf_counter()
        return torch.cuda.current_stream(self.gpu).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def _between(self, start: Any, end: Any) -> float:
        if self.gpu is None:
            return end - start
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end) / 1000
