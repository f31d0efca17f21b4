"""Chooses how each decoding step of one `generate` call runs.

A model in a new state takes three steps in stock. The first shows what code a step runs, the second
that it has no side effects, and the third is what the new program is checked against. A new size of
the batch or the cache needs only the last.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dsl_kernels.fusion import huggingface, sites
from dsl_kernels.fusion.decoding import graphs
from dsl_kernels.fusion.decoding.fixed import Floorplan, Inputs
from dsl_kernels.fusion.decoding.lessons import Lessons, ShapeLesson, StateLesson
from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.fusion.decoding.replay import Replay
from dsl_kernels.fusion.decoding.survey import Survey
from dsl_kernels.fusion.decoding.trial import Trial
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.reporting import stats

NAME = "generate"
LEARNING = "the step was being learned"
_SHORT = "too few steps were left to repay a graph"
_SIDE_EFFECTS = "the step changes Python state"
# Writing a program costs about three steps, which a short call would not win back.
_PATIENCE, _FEWEST_TO_LEARN, _FEWEST_TO_CAPTURE = 4, 8, 2
_OFTEN = 32  # Short calls that have taken this many steps in all will come again.
_MARGIN = 2  # Some models count their positions from 2.
_MOST_SIDE_EFFECTS = 3  # Another thread may have been to blame.


def count_stock(reason: str) -> None:
    stats.tally(NAME, "stock", reason).count += 1


class Decoder:
    def __init__(self, model: Any, lessons: Lessons, device: torch.device) -> None:
        self._model, self._lessons, self._device = model, lessons, device
        self._replay: Replay | None = None
        self._position_limit = huggingface.position_limit(model)
        self._is_committed = False
        self._survey: Survey | None = None
        self._state = StateLesson()
        self.refusal: str | None = None
        """Why stock serves the rest of the call."""

    def may_start_early(self, is_cache_seen: bool) -> bool:
        """Whether a step that turns out to be one too many would do no harm.

        A recurrent state cannot take it back, and past a table of positions it would be a fault.
        """
        if self._replay is None:
            return False
        fixed = self._replay.fixed
        return fixed.length + _MARGIN < self._position_limit and not (
            is_cache_seen and fixed.states
        )

    def start(self, inputs: Inputs) -> None:
        with self._declining():
            if self._replay:
                self._replay.start(inputs)

    def step(self, inputs: Inputs, steps_left: int) -> Any:
        """The step's outputs. `start` may have had these inputs already."""
        if self._replay and not self._replay.is_running:
            self.start(inputs)
        if self._replay and not (self._replay.is_running and self._replay.fixed.is_intact()):
            self.close()
        if self._replay is None:
            in_stock: Callable[[Inputs], Any] | None = self._stock
            if not self.refusal:
                with self._declining():
                    in_stock = self._choose(inputs, steps_left)
            if in_stock:
                return in_stock(inputs)
        assert self._replay
        stats.tally(NAME, "jit").count += 1
        return self._replay.finish()

    def close(self) -> None:
        replay, self._replay = self._replay, None
        if replay:
            replay.close()

    def _choose(self, inputs: Inputs, steps_left: int) -> Callable[[Inputs], Any] | None:
        """Starts a replay, or else returns what runs this step in stock and learns from it."""
        lessons, model = self._lessons, self._model
        is_first = not lessons.has_tried
        if steps_left < _FEWEST_TO_CAPTURE and not is_first:
            raise Refusal(_SHORT)
        plan = Floorplan(inputs, huggingface.mask_name(model))
        if self._survey is None:
            self._look()
        state, shape = self._state, self._state.shapes[plan.key]
        if reason := state.refusal or shape.refusal:
            raise Refusal(reason)
        plan.check_room(self._device)
        if shape.script:
            self._capture(plan, shape)
            return None
        shape.stock_steps += 1
        is_due = shape.stock_steps > _PATIENCE or self._is_committed
        is_repaid = steps_left >= _FEWEST_TO_LEARN or shape.stock_steps > _OFTEN
        if not (is_first or (is_due and is_repaid)):
            return self._stock
        self._is_committed = True
        if state.native_calls is None:
            if sys.getprofile():
                raise Refusal("a profiler was running")
            return self._observe
        return self._try(plan, shape) if state.is_pure else self._check_purity

    def _look(self) -> None:
        if self._lessons.side_effects >= _MOST_SIDE_EFFECTS:
            raise Refusal(_SIDE_EFFECTS)
        _check_modules(self._model)
        huggingface.listen_for_captures()  # It replaces functions, which a survey would notice.
        self._survey = survey = Survey(self._model, self._lessons.sources)
        if any(each.device not in (self._device, torch.device("cpu")) for each in survey.tensors):
            raise Refusal("the model is offloaded, or on several devices")
        autocast = torch.is_autocast_enabled(kind := self._device.type)
        settings = autocast and torch.get_autocast_dtype(kind), torch.get_default_dtype()
        self._state = self._lessons.states[survey.facts, settings]

    def _stock(self, inputs: Inputs) -> Any:
        count_stock(self.refusal or LEARNING)
        return self._model(**inputs, return_dict=True)

    def _observe(self, inputs: Inputs) -> Any:
        with self._lessons.sources.observing() as calls:
            outputs = self._stock(inputs)
        with self._declining():
            self._look()
            self._state.native_calls = calls
            self._state.refusal = calls.effect and f"the step calls {calls.effect}"
        return outputs

    def _check_purity(self, inputs: Inputs) -> Any:
        before, lessons = self._survey, self._lessons
        outputs = self._stock(inputs)
        with self._declining():
            if not (before and before.is_same(Survey(self._model, lessons.sources))):
                lessons.side_effects, lessons.has_tried = lessons.side_effects + 1, True
                raise Refusal(_SIDE_EFFECTS)
            lessons.side_effects, self._state.is_pure = 0, True
        return outputs

    def _try(self, plan: Floorplan, shape: ShapeLesson) -> Callable[[Inputs], Any]:
        assert self._survey and self._state.native_calls
        self._lessons.has_tried = True
        weights, may_launch = self._survey.tensors, self._state.native_calls.may_launch
        with _blaming(shape):
            trial = Trial(self._model, weights, plan, self._device, is_strict=may_launch)

        def judge(inputs: Inputs) -> Any:
            outputs = self._stock(inputs)
            with self._declining(), _blaming(shape):
                shape.script = trial.accepted(outputs)
            return outputs

        return judge

    def _capture(self, plan: Floorplan, shape: ShapeLesson) -> None:
        assert self._survey and shape.script
        weights = self._survey.tensors
        with _blaming(shape):
            self._replay = Replay(self._model, weights, plan, shape.script, self._device)
        self._lessons.pool, self._is_committed = self._replay.graph.pool, True
        if not self._replay.start(plan.inputs):
            raise Refusal("its cache is full")

    @contextmanager
    def _declining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.refusal = _reason(error)
            self.close()


@contextmanager
def _blaming(shape: ShapeLesson) -> Iterator[None]:
    """Remembers a failure, unless it is one that may pass."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        shape.refusal = _reason(error)
        raise Refusal(shape.refusal) from None


def _reason(error: Exception) -> str:
    signals.reraise_if_from_handler(error)
    logger.debug("A decoding step is left to stock", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError):
        return "there is no room for the cache to grow ahead"
    is_ours = isinstance(error, Refusal)
    return str(error) if is_ours else f"with fixed inputs, the step raised {type(error).__name__}"


def obstacle(model: Any, device: torch.device) -> str | None:
    """Why no step of a call can be replayed."""
    if device.type != graphs.DEVICE_TYPE:
        return f"the model is not on a {graphs.DEVICE_TYPE} device"
    if torch.is_grad_enabled() or not sites.is_ordinary_thread() or compat.is_compiling():
        return "the call is traced or transformed, or needs gradients"
    return huggingface.decoding_obstacle(model)


def _check_modules(model: nn.Module) -> None:
    if any(compat.global_module_hooks[:2]):
        raise Refusal("a hook is registered for every module")
    for module in model.modules():
        if not all(map(huggingface.is_idle_hook, compat.forward_hooks(module))):
            raise Refusal(f"a {type(module).__name__} has a hook")
        if compat.is_compiled(module):
            raise Refusal("the model is compiled")
