"""Keeps our hooks out of what PyTorch times in order to choose.

Inductor times `aten.mm` to decide whether to pad it, and its choice then runs as `mm.out`, which no
hook sees. It also stores such choices on disk, for jobs that never heard of us. Its passes, its
autotuner and the partitioner all measure through the timers below, whether the graph is a forward,
a backward that is compiled later on another thread, or a package's.
"""

from __future__ import annotations

import inspect
from types import ModuleType

from dsl_kernels.runtime import compat, imports
from dsl_kernels.runtime.dispatch.bypass import hooks_bypassed


def install() -> None:
    """Wraps each timer once the job imports it. This imports no compiler."""
    imports.when_imported(compat.BENCHMARKERS, _wrap_benchmarkers)
    imports.when_imported(compat.PROFILING_TIMER[0], _wrap_profiling_timer)


def _wrap_benchmarkers(module: ModuleType) -> None:
    for _, kind in inspect.getmembers(module, inspect.isclass):
        if kind.__module__ == module.__name__:
            for name in [name for name in vars(kind) if name.startswith("benchmark")]:
                _wrap(kind, name)


def _wrap_profiling_timer(module: ModuleType) -> None:
    _wrap(module, compat.PROFILING_TIMER[1])


def _wrap(owner: object, name: str) -> None:
    if inspect.isfunction(timer := vars(owner).get(name)):
        setattr(owner, name, hooks_bypassed()(timer))
