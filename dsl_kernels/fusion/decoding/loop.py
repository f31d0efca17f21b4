"""Runs transformers' own sampling loop, with a stand-in for the model.

The loop waits for the GPU after every token, to see whether to stop. The next step is started just
before that, so the loop's own work overlaps it. Nothing sees that step unless the loop goes on.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dsl_kernels.fusion import foresight
from dsl_kernels.fusion.decoding import decoder, graphs
from dsl_kernels.fusion.decoding.decoder import Decoder
from dsl_kernels.fusion.decoding.lessons import Lessons
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.runtime import signals
from dsl_kernels.runtime.dispatch import switches

_lessons = WeakIdKeyDictionary()
_wrapped: set[tuple[type, str]] = set()
_lock = threading.Lock()


def serve(model: nn.Module) -> None:
    """Has the model's `generate` replay its steps, if it has one."""
    if (mixin := generation.generation_mixin(model)) is None or model in _lessons:
        return
    _lessons[model] = Lessons()
    with _lock:
        for name, kind in generation.DECODING_METHODS.items():
            if name in vars(mixin) and (mixin, name) not in _wrapped:
                _wrapped.add((mixin, name))
                setattr(mixin, name, _wrapper(vars(mixin)[name], kind))


def leave(model: nn.Module) -> None:
    _lessons.pop(model, None)


def _wrapper(method: Callable[..., Any], unserved: str | None) -> Callable[..., Any]:
    """`generate` takes its loop from the class, so every model calls this. Others pass through."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        lessons = _lessons.get(model) if isinstance(model, nn.Module) else None
        if lessons is None or switches.current().state == "disabled":
            return method(model, *args, **kwargs)
        is_first, lessons.has_generated = not lessons.has_generated, True
        call = signature.bind(model, *args, **kwargs)
        given = call.arguments
        reason = unserved or generation.loop_obstacle(given)
        if reason := reason or decoder.obstacle(model, model.device):
            decoder.count_stock(reason)
            return method(model, *args, **kwargs)
        config, criteria = given["generation_config"], given["stopping_criteria"]
        is_cache_seen = generation.is_cache_seen(config, kwargs)
        steps = Decoder(model, lessons, is_first=is_first, is_cache_seen=is_cache_seen)
        lengths = generation.sure_length(config, criteria), config.max_length or sys.maxsize
        given["self"] = loop = _Loop(model, steps, *lengths)
        given["stopping_criteria"] = _Criteria(criteria, loop)
        try:
            with foresight.generating(model, given.get("input_ids"), config):
                return method(*call.args, **call.kwargs)
        finally:
            steps.close()
            graphs.trim()

    return wrapper


class _Loop:
    """What the loop takes for the model."""

    def __init__(self, model: Any, steps: Decoder, least: int, most: int) -> None:
        self._model, self._steps, self._least, self._most = model, steps, least, most
        self._kwargs: dict[str, Any] = {}
        self._options: dict[str, Any] = {}
        """What else the loop passes when it prepares a step, for an early one to pass too."""
        self._prepared: tuple[Tensor, Any] | None = None
        self._length = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *, return_dict: bool, **inputs: Any) -> Any:
        return self._steps.step(
            inputs, max(1, self._least - self._length), self._most - self._length
        )

    def get_compiled_call(self, *args: Any, **kwargs: Any) -> Any:
        decoder.count_stock("transformers compiles the step for a static cache")
        return self._model.get_compiled_call(*args, **kwargs)

    def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        self._kwargs = self._model._update_model_kwargs_for_generation(*args, **kwargs)
        return self._kwargs

    def prepare_inputs_for_generation(self, text: Tensor, **kwargs: Any) -> Any:
        prepared, self._prepared, self._length = self._prepared, None, text.shape[-1]
        if prepared and prepared[0] is text:
            return prepared[1]
        if prepared:
            self._steps.close()
        self._options = {name: kwargs[name] for name in kwargs.keys() - self._kwargs.keys()}
        return self._model.prepare_inputs_for_generation(text, **kwargs)

    def start_early(self, text: Tensor) -> None:
        if text.shape[-1] >= self._most or not self._steps.may_start_early():
            return
        try:
            inputs = self.prepare_inputs_for_generation(text, **self._options, **self._kwargs)
        except Exception as error:  # If the loop goes on, it gets this error for itself.
            return signals.reraise_if_from_handler(error)
        self._prepared = text, inputs
        self._steps.start(inputs)


class _Criteria(list[Any]):
    """The stopping criteria, which are the last to see a new token before the loop waits."""

    def __init__(self, criteria: Any, loop: _Loop) -> None:
        super().__init__(criteria)
        self._criteria, self._loop = criteria, loop

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criteria, name)

    def __call__(self, text: Tensor, *args: Any, **kwargs: Any) -> Any:
        verdicts = self._criteria(text, *args, **kwargs)
        self._loop.start_early(text)
        return verdicts
