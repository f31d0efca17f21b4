"""Learns a step from the steps that stock runs, as far as the call's budget allows.

A model in a new state takes three. The first shows what code a step runs, the second that it has no
side effects, and the third is what the new program is checked against. A new size of the batch or
the cache needs only the last.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.decoding.budget import OBSERVATION, SURVEY, TRIAL, Budget, capture_price
from dsl_kernels.fusion.decoding.floorplan import CHANGING, NO_ROOM, Floorplan
from dsl_kernels.fusion.decoding.lessons import Lessons, ShapeLesson, StateLesson
from dsl_kernels.fusion.decoding.program import Passing, Refusal
from dsl_kernels.fusion.decoding.survey import NativeCalls, Survey
from dsl_kernels.fusion.decoding.trial import Trial
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.log import logger

LEARNING = "the step was being learned"
SHORT = "too few steps were sure to follow to repay a graph"
_SIDE_EFFECTS = "the step changes Python state"
_MOST_SIDE_EFFECTS = 3  # Another thread may have been to blame.
_OFTEN = 128  # Calls that have waited this many steps in all have saved twice a trial's price.


class Stage(NamedTuple):
    """What to do round one of stock's steps, and then with its outputs."""

    around: AbstractContextManager[Any] = nullcontext()
    after: Callable[[Any], None] = lambda outputs: None
    reason: str = LEARNING


class Learner:
    def __init__(
        self, model: nn.Module, lessons: Lessons, budget: Budget, device: torch.device
    ) -> None:
        self._model, self._lessons, self._budget, self._device = model, lessons, budget, device
        self._survey: Survey | None = None
        self._state, self._side_effects_before = StateLesson(), lessons.side_effects
        self._last_keys: tuple[Any, Any] = None, None

    @property
    def weights(self) -> list[Tensor]:
        assert self._survey
        return self._survey.tensors

    def recall(self, plan: Floorplan) -> ShapeLesson:
        """What is known of such a step, for the model as it is now."""
        if plan.cache_key == self._last_keys[0] and plan.key != self._last_keys[1]:
            raise Refusal(CHANGING)
        is_new, self._last_keys = plan.key != self._last_keys[1], (plan.cache_key, plan.key)
        if self._survey is None:
            self._budget.charge(SURVEY)
            self._look()
        shape = self._state.shapes[plan.key]
        self._lessons.last_refusal = reason = self._state.refusal or shape.refusal
        if reason:
            raise Refusal(reason)
        if is_new and shape.waited >= _OFTEN:  # Learning at once leaves most steps to repay it.
            shape.waited = 0
            self._budget.grant()
        return shape

    def stage(self, plan: Floorplan, shape: ShapeLesson) -> Stage:
        """What to learn from the next step, which has no program."""
        done = 0 if self._state.native_calls is None else 2 if self._state.is_pure else 1
        prices = (OBSERVATION, SURVEY, TRIAL, capture_price())[done:]
        if not self._budget.buy(*prices, room=plan.end - plan.length):
            shape.waited += 1
            return Stage(reason=SHORT)
        if self._state.native_calls is None:
            return self._observation()
        return self._trial(plan, shape) if self._state.is_pure else Stage(after=self._check_purity)

    def _look(self) -> None:
        if self._lessons.side_effects >= _MOST_SIDE_EFFECTS:
            raise Refusal(_SIDE_EFFECTS)
        _check_modules(self._model)
        generation.listen_for_captures()  # It replaces functions, which a survey would notice.
        self._survey = survey = Survey(self._model, self._lessons.sources)
        autocast = torch.is_autocast_enabled(kind := self._device.type)
        settings = autocast and torch.get_autocast_dtype(kind), torch.get_default_dtype()
        self._state = self._lessons.states[survey.facts, settings]
        if not {each.device for each in survey.tensors} <= {self._device, torch.device("cpu")}:
            self._state.refusal = "the model is offloaded, or on several devices"

    def _observation(self) -> Stage:
        if sys.getprofile():
            raise Refusal("a profiler was running")
        calls = NativeCalls()

        def after(outputs: Any) -> None:
            self._look()
            self._state.native_calls = calls
            self._state.refusal = calls.effect and f"the step calls {calls.effect}"

        return Stage(self._lessons.sources.observing(calls), after)

    def _check_purity(self, outputs: Any) -> None:
        lessons = self._lessons
        if not (self._survey and self._survey.is_same(Survey(self._model, lessons.sources))):
            # Calls that overlap may all have seen one change, so they count once.
            lessons.side_effects = max(lessons.side_effects, self._side_effects_before + 1)
            raise Refusal(_SIDE_EFFECTS)
        lessons.side_effects, self._state.is_pure = 0, True

    def _trial(self, plan: Floorplan, shape: ShapeLesson) -> Stage:
        shape.waited = 0
        is_strict = bool(self._state.native_calls and self._state.native_calls.may_launch)
        with blaming(shape):
            trial = Trial(self._model, self.weights, plan, self._device, is_strict=is_strict)

        def after(outputs: Any) -> None:
            with blaming(shape):
                shape.script = trial.accepted(outputs)

        return Stage(after=after)


@contextmanager
def blaming(shape: ShapeLesson) -> Iterator[None]:
    """Remembers a failure, unless it is one that may pass."""
    try:
        yield
    except (torch.OutOfMemoryError, Passing):
        raise
    except Exception as error:
        shape.refusal = reason_for(error)
        raise Refusal(shape.refusal) from None


def reason_for(error: Exception) -> str:
    signals.reraise_if_from_handler(error)
    link, ours = error.__context__, [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    while isinstance(link, Exception):
        link = link.__context__
    # Cleaning up after an interrupt may itself fail. The caller may be handling an older one.
    if link and any(frame in ours for frame, _ in traceback.walk_tb(link.__traceback__)):
        raise link
    logger.debug("A decoding step is left to stock", exc_info=error)
    # From Python 3.12 a context manager's frames are in a cycle with it, and would keep the cache.
    error.__traceback__ = None
    if isinstance(error, torch.OutOfMemoryError):
        return NO_ROOM
    is_ours = isinstance(error, Refusal)
    return str(error) if is_ours else f"with fixed inputs, the step raised {type(error).__name__}"


def _check_modules(model: nn.Module) -> None:
    if any(compat.global_module_hooks[:2]):
        raise Refusal("a hook is registered for every module")
    for module in model.modules():
        if not all(map(generation.is_idle_hook, compat.forward_hooks(module))):
            raise Refusal(f"a {type(module).__name__} has a hook")
        if compat.is_compiled(module):
            raise Refusal("the model is compiled")
