"""The switches that route PyTorch's ops to CuTe DSL kernels.

They are process-wide, as those in `torch.backends` are, because backward passes and checkpoint
recomputation run on other threads. The innermost open block wins.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from torch import nn

from dsl_kernels.installed import load_all_ops, load_overriding_ops, registered_ops
from dsl_kernels.runtime import compat, registry, signals
from dsl_kernels.runtime.dispatch import hooks, switches
from dsl_kernels.runtime.dispatch.router import KernelUnavailable
from dsl_kernels.runtime.explaining import inspection
from dsl_kernels.runtime.explaining.explain import Explanation
from dsl_kernels.runtime.explaining.models import explain_model
from dsl_kernels.runtime.graphs import export, inductor, timers
from dsl_kernels.runtime.reporting import recording
from dsl_kernels.runtime.reporting import stats as counters
from dsl_kernels.runtime.reporting.stats import Stats
from dsl_kernels.runtime.settings import CompileMode, Switch

if TYPE_CHECKING:
    from dsl_kernels.runtime.graphs.export import ExportedProgram

__all__ = [
    "Explanation",
    "KernelUnavailable",
    "Stats",
    "disable",
    "disabled",
    "enable",
    "enabled",
    "explain",
    "record",
    "route_exported",
    "stats",
]


@contextmanager
def enabled(
    *, ops: str | Iterable[str] | None = None, compile: CompileMode = "wait", strict: bool = False
) -> Iterator[None]:
    """Serve eligible PyTorch calls with our kernels, inside a block.

    Args:
        ops: The names of the ops to route. By default, all of them. A forward and its backward
            are routed together, whichever is named.
        compile: What a call does when its kernel is not built. `"wait"` compiles it,
            `"background"` uses stock until it is compiled, and `"never"` uses stock.
        strict: Raise `KernelUnavailable` where an eligible call would fall back to stock.
    """
    with switches.block(_on(ops, compile, strict)):
        yield


@contextmanager
def disabled() -> Iterator[None]:
    """Run only stock PyTorch inside a block, even for direct functions.

    PyTorch's own CuTe kernels are off too.
    """
    with switches.block(_off()):
        yield


def enable(
    *, ops: str | Iterable[str] | None = None, compile: CompileMode = "wait", strict: bool = False
) -> None:
    """Like `enabled`, but with no `with` block. It applies whenever no block is open."""
    switches.set_base(_on(ops, compile, strict))


def disable() -> None:
    """Like `disabled`, but with no `with` block. It applies whenever no block is open."""
    switches.set_base(_off())


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """How `function(*args, **kwargs)` would be served, and why. Runs and compiles nothing.

    Where no switch has been set, it answers for `enabled()`. For a model it says what each layer
    gets, which takes one forward pass in stock.
    """
    if isinstance(function, nn.Module):
        from dsl_kernels.fusion import prospects

        return explain_model(load_all_ops(), function, args, kwargs, prospects.sentences)
    return inspection.explain(load_all_ops(), function, args, kwargs)


def stats(*, reset: bool = False) -> Stats:
    """Calls by op and route, reasons for stock, cache hits and compiles, as plain data."""
    snapshot = counters.snapshot(compiled_too_early=inductor.compiled_too_early())
    if reset:
        counters.reset()
        switches.forget_routes()
    return snapshot


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the calls made inside a block to a workload file, whether or not routing is on."""
    from dsl_kernels.runtime.reporting import workload_file

    load_overriding_ops()
    file = Path(path).absolute()  # The job may change its directory.
    signals.sheltered(lambda: workload_file.check(file))
    calls: recording.Calls = {}
    try:
        with switches.recording_into(calls):
            yield
    finally:
        signals.sheltered(lambda: workload_file.add_calls(file, list(calls)))


def route_exported(program: ExportedProgram) -> ExportedProgram:
    """A copy of an exported program, for inference, with our custom ops wherever they would serve.

    `torch.export` itself always gives aten ops. A process that loads the copy needs this package.
    """
    return export.routed(program, load_all_ops())


def _on(ops: str | Iterable[str] | None, compile: CompileMode, strict: bool) -> Switch:
    load_overriding_ops()
    if compile not in get_args(CompileMode):
        raise ValueError(f"compile must be 'wait', 'background' or 'never', not {compile!r}")
    names = None if ops is None else frozenset([ops] if isinstance(ops, str) else ops)
    if names and not names <= registry.ops.keys():
        known = registered_ops()
        if unknown := sorted(map(repr, names - known.keys())):
            valid = ", ".join(sorted(known))
            raise ValueError(f"unknown op {unknown[0]}; the valid ones are {valid}")
    switch = Switch("enabled", names and registry.paired(names), compile, bool(strict))
    for op in list(registry.ops.values()) if strict else ():
        if switch.hooks(op.name) and (obstacle := hooks.obstacle(op)):
            # With no hook installed, no call could raise this later.
            raise KernelUnavailable(obstacle.reason)
    if obstacle := compat.INDUCTOR.obstacle():
        compat.warn_of(obstacle)
    return switch


def _off() -> Switch:
    load_overriding_ops()  # PyTorch's own overrides of these ops must be bypassed too.
    return Switch("disabled")


# Install at import, and not at the first switch, so that code compiled before that switch follows
# it too.
inductor.install(load_overriding_ops)
timers.install()
