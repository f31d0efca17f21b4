"""Times each source that may mark the script's steps, and decides which one counts."""

from __future__ import annotations

import bisect
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dsl_kernels.cli.compare import samples, watching
from dsl_kernels.cli.compare.messages import Course, Kind, Plan, Source
from dsl_kernels.cli.compare.profiling import Profiler
from dsl_kernels.cli.compare.series import Series

PATIENCE = 60.0
"""The seconds for which a series with enough steps waits for a more telling one that is due."""
_SAMPLED_STEPS = 10  # After many steps of training, any difference in rounding has grown.
_MOST_ACCUMULATED = 1024
_RANKS = {kind: rank for rank, kind in enumerate(get_args(Kind))}
_UNLEARNED = len(_RANKS)  # A module with no parameters is more often a loss or a transform.


class Timer:
    """Listens to a `Watcher`. It calls `on_enough` once, when a series has all of its steps."""

    def __init__(self, plan: Plan, on_enough: Callable[[], None]) -> None:
        self.profiler = Profiler()
        self.start: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.has_slow_optimizer = False
        self._plan, self._on_enough, self._lock = plan, on_enough, threading.RLock()
        self._all: list[Series] = []
        """The most telling come first: by rank, and then in the order of their first calls."""
        self._by_owner, self._by_generator = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._forms: dict[Series, Any] = {}
        """For each optimizer's series, its class and the shapes of its parameters."""
        self._earlier: dict[Series, Any] = {}
        """Those that began before the latest optimizer was made."""
        self._models: list[weakref.ref[nn.Module]] = []
        self._chosen: Series | None = None
        self._accumulated = 0
        """The backward passes since an optimizer last stepped."""
        self._calls = itertools.count(1)
        self._last_signs = {_RANKS["module"]: time.monotonic()}
        """By rank, when there was last a reason to expect such a step."""

    def chosen(self) -> Series | None:
        """The series that has enough steps, or else the most telling one."""
        wanted = [each for each in self._all if self._is_wanted(each) and each.is_usable]
        best = min(wanted, key=lambda each: (each.rank, -len(each)), default=None)
        return best if self._chosen is None else self._chosen

    def outputs(self) -> list[Tensor]:
        candidates = self.chosen(), *self._all
        return next((x.outputs for x in candidates if x is not None and x.outputs), [])

    def models(self) -> list[nn.Module]:
        return [model for each in self._models if (model := each()) is not None]

    def optimizer_made(self) -> None:
        self._last_signs[_RANKS["optimizer"]] = time.monotonic()
        self._earlier = dict(self._forms)

    def optimizer_began(self) -> None:
        self.profiler.begin_optimizer()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self.profiler.end_optimizer()
        self._accumulated = 0
        if optimizer not in self._by_owner:
            groups = optimizer.param_groups
            self.has_slow_optimizer |= not all(each.get("fused", True) for each in groups)
            self._by_owner[optimizer] = self._series_of(optimizer)
        self._end(self._by_owner[optimizer])

    def profiler_made(self) -> None:
        self.profiler.give_way()

    def backward_ended(self, loss: Any) -> None:
        self._accumulated += 1
        if _RANKS["optimizer"] in self._last_signs and self._accumulated <= _MOST_ACCUMULATED:
            self._last_signs[_RANKS["optimizer"]] = time.monotonic()
        if len(self.losses) < _SAMPLED_STEPS and isinstance(loss, Tensor) and loss.numel() == 1:
            self.losses += samples.take(loss)
        if torch.autograd not in self._by_owner:
            self._by_owner[torch.autograd] = self._new("backward", "backward", self.losses)
        self._end(self._by_owner[torch.autograd])

    def module_began(self, module: nn.Module, inputs: Any) -> None:
        self.profiler.end_optimizer()  # An optimizer's closure may call the model.
        if module in self._by_owner:
            return
        watching.look_away(module)
        kind, state = type(module), [*module.parameters()]
        if state:
            self._meet(module, inputs)
            self._by_owner[module] = self._new("module", kind.__name__, state)
            return
        if kind not in self._by_owner:  # A script may make a new one for each call.
            self._by_owner[kind] = self._new("module", kind.__name__, [], _UNLEARNED)
        self._by_owner[module] = self._by_owner[kind]

    def module_ended(self, module: nn.Module, result: Any) -> None:
        if (series := self._by_owner.get(module)) is not None:
            self._end(series, result)

    def generate_began(self, model: Any, inputs: Any) -> None:
        if model not in self._by_generator:
            self._meet(model, inputs)
            self._by_generator[model] = self._new(
                "generate", type(model).__name__, model.parameters()
            )
        series = self._by_generator[model]
        self._profile_from_here(series)
        series.begin()

    def generate_ended(self, model: Any, new_tokens: Tensor | None) -> None:
        tokens = 1 if new_tokens is None else max(1, new_tokens.shape[-1])
        self._end(self._by_generator[model], new_tokens, tokens)

    def _series_of(self, optimizer: Optimizer) -> Series:
        """A script may make its optimizer anew for each fold or sample, and the steps go on."""
        state = [each for group in optimizer.param_groups for each in group["params"]]
        form = type(optimizer), [each.shape for each in state if not is_lazy(each)]
        for series, known in self._earlier.items():
            if known == form:
                del self._earlier[series]
                return series
        series = self._new("optimizer", type(optimizer).__name__, state)
        self._forms[series] = form
        return series

    def _meet(self, model: nn.Module, inputs: Any) -> None:
        self._models.append(weakref.ref(model))
        self.start = self.start or samples.take(inputs) + samples.take([*model.parameters()])

    def _new(self, kind: Kind, name: str, state: Iterable[Tensor], rank: int = 0) -> Series:
        source = Source(kind, name, sum(each.source[:2] == (kind, name) for each in self._all))
        series = Series(source, rank or _RANKS[kind], state)
        bisect.insort(self._all, series, key=lambda each: each.rank)
        return series

    def _is_wanted(self, series: Series) -> bool:
        if self._plan.is_stock:
            return self._plan.kind in (None, series.source.kind)
        return self._course_of(series) is not None

    def _course_of(self, series: Series) -> Course | None:
        course = self._plan.course
        return course if course and course.source == series.source else None

    def _end(self, series: Series, result: Any = None, tokens: int = 1) -> None:
        with self._lock:
            now = self._last_signs[series.rank] = time.monotonic()
            is_part = self._is_part_of_another(series)
            series.last_call = next(self._calls)
            if is_part or self._chosen is not None:
                return
            if series.full_since is None:
                series.end(tokens)
                if len(series) <= _SAMPLED_STEPS:
                    series.outputs += samples.take(result)
                if self._is_full(series):
                    series.full_since = now
                elif series.is_periodic and len(series.threads) == 1:
                    self._profile_from_here(series)
            if self._is_wanted(series) and self._may_finish(series, now):
                self._chosen = series
                self.profiler.stop()
                self._on_enough()

    def _is_part_of_another(self, series: Series) -> bool:
        """Whether a more telling source has been called since this one was. It goes untimed."""
        if not series.is_periodic:
            return False
        rivals = itertools.takewhile(lambda each: each is not series, self._all)
        return any(
            each.last_call > series.last_call and self._plan.kind in (None, each.source.kind)
            for each in rivals
        )

    def _is_full(self, series: Series) -> bool:
        if course := self._course_of(series):
            return len(series) == course.steps
        return series.has_enough(self._plan.steps)

    def _may_finish(self, series: Series, now: float) -> bool:
        if series.full_since is None:
            return False
        if self._plan.kind or not self._plan.is_stock:
            return True
        signs = [when for rank, when in self._last_signs.items() if rank < series.rank]
        return not signs or now - max(*signs, series.full_since) > PATIENCE

    def _profile_from_here(self, series: Series) -> None:
        course = self._course_of(series)
        if course and course.profiled and len(series) == course.steps - course.profiled:
            self.profiler.start(series.gpu)
