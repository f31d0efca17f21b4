"""A function that matched a pattern, and a generated function for each way in which it is called.

A function may branch on a dtype, a rank or an attribute, so what a trace found holds only for the
calls that pass its guards. Any other call is traced anew.
"""

from __future__ import annotations

import abc
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels import Decline, Op
from dsl_kernels.fusion import passes
from dsl_kernels.fusion.guards import DECLINED, STALE, Guarded, Guards
from dsl_kernels.fusion.patches import Patch
from dsl_kernels.fusion.tape import Mismatch, leaves_of
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch import switches, tensors
from dsl_kernels.runtime.records import modes

DEVICE_TYPE = "cuda"
_MOST_TRACES, TRIED_WHEN_FULL = 128, 8


class Verdict(NamedTuple):
    is_match: bool
    detail: str
    """The formula's variety, or why the function does not match."""
    is_near: bool = False
    is_whole: bool = False
    """Whether the trace ran to the end. If so, this miss's reason is preferred in the report."""
    integers: Sequence[int] = ()
    """The integer attributes that the trace read."""
    has_raised: bool = False
    """Whether the code itself raised, which tells more about the guess than about the code."""


class Outcome:
    """What a trace of a real call has generated."""

    def __init__(self, guards: Guards, body: list[str], *, is_match: bool) -> None:
        self.is_match, self._guards, self._body = is_match, guards, body
        self.run = guards.compile(body, [f"if is_direct and ({_unusual(guards)}): return STALE"])
        if not compat.HOOKS.missing:
            compat.hide_from_dynamo(self.run)

    @functools.cached_property
    def repeat(self) -> Guarded:
        return self._guards.compile_unchecked(self._body)


class Site(abc.ABC):
    """A function and its traces. All modules of one class share a site."""

    def __init__(self, op: Op, function: Any) -> None:
        self.function, self._router = function, switches.router_of(op)
        self._outcomes: list[Outcome] = []

    @abc.abstractmethod
    def guess(self, module: nn.Module | None) -> Verdict:
        """Whether the function matches, before any call has been seen."""

    @abc.abstractmethod
    def _traced(self, module: Any, args: Any, kwargs: Any) -> Outcome | None:
        """The outcome for this call and those like it, or None if that cannot be settled now."""

    def in_graph(self, module: nn.Module) -> Callable[..., Any] | None:
        """What Dynamo is to trace in the function's place, if not the function itself."""
        return None

    def find(self, patch: Patch, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves a call that `patch.run` would not, and leaves the patch with a better one."""
        at = passes.position()
        choices = passes.choices(at, self) if at else set()
        if at and at.is_recomputing and len(choices) <= 1:
            first = next(iter(choices), None)
            result = first.repeat(module, args, kwargs) if first else DECLINED
            return DECLINED if result is STALE else result
        candidates = self._candidates(patch, module, args, kwargs)
        listener = modes.listener.get()
        for outcome in _unheard(candidates, listener) if listener else candidates:
            patch.run, patch.last = outcome.run, outcome
            if (result := outcome.run(module, args, kwargs, False)) is not STALE:
                choices.add(outcome if outcome.is_match else None)
                return result
        choices.add(None)
        return DECLINED

    def _candidates(self, patch: Patch, module: Any, args: Any, kwargs: Any) -> Iterator[Outcome]:
        """The outcomes that may serve a call, likeliest first, and at last a new trace's."""
        if not is_ordinary_thread():
            return
        if patch.last:
            yield patch.last
        if not _are_ordinary(tensors_in(args, kwargs)):
            return
        if len(self._outcomes) >= _MOST_TRACES:
            yield from self._outcomes[:TRIED_WHEN_FULL]
            self._decline("its arguments or attributes keep changing")
            return
        yield from self._outcomes[::-1]
        with unwarned():
            outcome = self._traced(module, args, kwargs)
        if outcome:
            self._outcomes.append(outcome)
            yield outcome

    def _serving(self, guards: Guards, serve: Callable[..., Any], *sources: str) -> Outcome:
        """`serve` gets the values of these sources, and returns None to decline."""
        call = f"out = {guards.constant(serve)}({', '.join(sources)})"
        return Outcome(guards, [call, "return DECLINED if out is None else out"], is_match=True)

    def _declining(self, guards: Guards, reason: str) -> Outcome:
        return Outcome(
            guards, [f"return {guards.constant(self._decline)}({reason!r})"], is_match=False
        )

    def _decline(self, reason: str) -> Any:
        if not self._router.off:
            why = Decline(f"a fused layer ran its own code, because {reason}")
            self._router.decline(why).tally.count += 1
        return DECLINED


def is_ordinary_thread() -> bool:
    """Whether nothing is watching or transforming the calls of this thread."""
    return tensors.are_plain(()) and not (compat.under_transform() or compat.is_watched())


def _unheard(outcomes: Iterator[Outcome], listener: modes.Listener) -> Iterator[Outcome]:
    """Finding an outcome, by a trace if need be, is no part of the call that is listened to."""
    while True:
        with listener.paused():
            outcome = next(outcomes, None)
        if outcome is None:
            return
        yield outcome


class _ThisThread:
    """Stands for the module's pattern in a filter of warnings."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, module: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def unwarned() -> Iterator[None]:
    """Hides the warnings about stand-ins. `catch_warnings` would hide every thread's."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, Warning, _ThisThread(), 0))
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread may have reset them.
            filters.remove(entry)


def is_served(tensor: Tensor) -> bool:
    return tensor.is_cuda


def is_capturing() -> bool:
    """A CUDA graph's capture cannot wait for a result."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _unusual(guards: Guards) -> str:
    """A quick source for whether a call needs `Site.find`, because of a mode or a checkpoint."""
    tests = [f"{guards.constant(each)}()" for each in compat.THREAD_WATCHERS]
    tests.append(f"{guards.constant(compat.forward_ad)}.{compat.FORWARD_LEVEL} >= 0")
    tests.append(passes.saving_source(guards))
    mode, is_watched = map(guards.constant, (compat.has_function_mode, compat.is_watched))
    return " or ".join([*tests, f"{mode}() and {is_watched}()"])


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [each for each in leaves_of((args, *kwargs.values())) if isinstance(each, Tensor)]


def _are_ordinary(given: list[Tensor]) -> bool:
    return any(map(is_served, given)) and tensors.are_plain(given)


def outcome_of(trial: Any) -> Any:
    """The trial's plan, or why there is none."""
    try:
        with compat.DisableTorchFunction():
            return trial.plan()
    except Exception as error:
        return reason_of(error, "its steps are unusual")


def reason_of(error: Exception, default: str) -> str:
    if isinstance(error, Mismatch):
        return str(error)
    signals.reraise_if_from_handler(error)
    return default


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(Site.find)
