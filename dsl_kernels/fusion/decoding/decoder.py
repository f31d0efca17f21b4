"""Runs each decoding step of one `generate` call, as a replay or in stock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dsl_kernels.fusion import sites
from dsl_kernels.fusion.decoding import graphs
from dsl_kernels.fusion.decoding.budget import Budget, capture_price
from dsl_kernels.fusion.decoding.floorplan import Floorplan, Inputs
from dsl_kernels.fusion.decoding.learner import SHORT, Learner, Stage, blaming, reason_for
from dsl_kernels.fusion.decoding.lessons import Lessons
from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.fusion.decoding.replay import Replay
from dsl_kernels.fusion.decoding.survey import no_collections
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.reporting import stats

NAME = "generate"
_FEWEST_TO_CAPTURE = 4  # A survey and a capture cost up to three steps of a small model.
_LULL = 16  # A model that was refused is surveyed again only after this many steps of a call.
_MARGIN = 2  # Some models count their positions from 2.


def count_stock(reason: str) -> None:
    stats.tally(NAME, "stock", reason).count += 1


def obstacle(model: Any, device: torch.device) -> str | None:
    """Why no step of a call can be replayed."""
    if device.type != graphs.DEVICE_TYPE:
        return f"the model is not on a {graphs.DEVICE_TYPE} device"
    if torch.is_grad_enabled() or not sites.is_ordinary_thread() or compat.is_compiling():
        return "the call is traced or transformed, or needs gradients"
    return generation.decoding_obstacle(model)


class Decoder:
    def __init__(
        self, model: Any, lessons: Lessons, *, is_first: bool, is_cache_seen: bool
    ) -> None:
        self._model, self._lessons, self._device = model, lessons, model.device
        self._is_cache_seen, self._position_limit = is_cache_seen, generation.position_limit(model)
        self._budget, self._is_first = Budget(), is_first
        if is_first:
            self._budget.grant()
        self._learner = Learner(model, lessons, self._budget, self._device)
        self._replay: Replay | None = None
        self._refusal = lessons.last_refusal
        """Why stock serves the rest of the call, or of the lull."""
        self._lull = _LULL if self._refusal else 0
        self._may_stop_early, self._steps = lessons.stopped_early, 0

    def may_start_early(self) -> bool:
        """Whether a step that turns out to be one too many would do no harm.

        A recurrent state cannot take it back, and past a table of positions it would be a fault.
        """
        if (replay := self._replay) is None:
            return False
        leaves_trace = replay.script.writes_to_model or (
            self._is_cache_seen and replay.fixed.states
        )
        return replay.fixed.length + _MARGIN < self._position_limit and not leaves_trace

    def start(self, inputs: Inputs) -> None:
        if self._replay and not self._replay.is_running:
            with self._declining():
                self._replay.start(inputs)

    def step(self, inputs: Inputs, sure_steps: int, steps_left: int) -> Any:
        """The step's outputs. `start` may have had these inputs already."""
        self._steps += 1
        self._budget.begin_step(sure_steps)
        self._lessons.stopped_early = self._steps < _FEWEST_TO_CAPTURE and steps_left > 1
        self.start(inputs)
        if self._replay and not (self._replay.is_running and self._replay.fixed.is_intact()):
            self.close()
        is_wary = self._may_stop_early and self._steps <= _FEWEST_TO_CAPTURE
        is_short = (sure_steps if is_wary else steps_left) < _FEWEST_TO_CAPTURE
        stage = Stage(reason=SHORT)
        if not (self._replay or self._refusal) and (self._is_first or not is_short):
            # Its many passing objects would grow old, and bring on a collection of everything.
            with self._declining(), no_collections():
                stage = self._prepare(inputs)
        if self._replay:
            stats.tally(NAME, "jit").count += 1
            self._budget.note_replay()
            return self._replay.finish()

        count_stock(self._refusal or stage.reason)
        with stage.around:
            outputs = self._model(**inputs, return_dict=True)
        with self._declining():
            stage.after(outputs)
        if self._lull:
            self._lull -= 1
            self._refusal = self._refusal if self._lull else None
        return outputs

    def close(self) -> None:
        replay, self._replay = self._replay, None
        if replay:
            replay.close(compacts=self._is_cache_seen)

    def _prepare(self, inputs: Inputs) -> Stage:
        """Starts a replay if there is a program, and otherwise says what to learn from stock."""
        learner, plan = self._learner, Floorplan(inputs, generation.mask_name(self._model))
        shape = learner.recall(plan)
        plan.check_room(self._device)
        if shape.script is None:
            return learner.stage(plan, shape)
        if not self._budget.buy(capture_price(shape.script.share), room=plan.end - plan.length):
            return Stage(reason=SHORT)
        with blaming(shape):
            given = self._model, learner.weights, plan, shape.script
            self._replay = Replay(*given, self._device, self._lessons)
        if not self._replay.start(inputs):
            raise Refusal("its cache is full")
        return Stage()

    @contextmanager
    def _declining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._refusal = reason_for(error)
            self.close()
