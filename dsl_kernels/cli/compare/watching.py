"""Notices a script's optimizer steps, backward passes, `generate` calls and outermost modules.

A module's hook would make fused layers and the decoding graph decline, and so would another
`Module.__call__`. So modules are watched where `Module.compile` puts its function: `Module` itself
gets ours as the default, and each module inside a watched one gets None, which is stock's own
default. Inner calls then cost nothing more, and no pickle or copy holds anything of ours.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dsl_kernels.cli.compare import memory
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.imports import when_imported


class Listener(Protocol):
    """Is told only of outermost calls, and of none that is being traced or captured."""

    def optimizer_made(self) -> None: ...
    def optimizer_began(self) -> None: ...
    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...
    def profiler_made(self) -> None: ...
    def backward_ended(self, loss: Any) -> None: ...
    def module_began(self, module: nn.Module, inputs: Any) -> None: ...
    def module_ended(self, module: nn.Module, result: Any) -> None: ...
    def generate_began(self, model: nn.Module, inputs: Any) -> None: ...
    def generate_ended(self, model: nn.Module, new_tokens: Tensor | None) -> None: ...


def look_away(model: nn.Module) -> None:
    """Has the modules inside a model called exactly as they are in stock."""
    for each in itertools.islice(model.modules(), 1, None):
        vars(each).setdefault(compat.COMPILED_CALL, None)


class _Untrue(functools.partial[Any]):
    """PEFT takes a module for a compiled one if this is true. PyTorch asks only if it is None."""

    def __bool__(self) -> bool:
        return False


class _Thread(threading.local):
    is_in_module = is_in_generate = False

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        before = self.is_in_module, self.is_in_generate
        self.is_in_module = self.is_in_generate = True
        try:
            yield
        finally:
            self.is_in_module, self.is_in_generate = before


class Watcher:
    def __init__(self, listener: Listener) -> None:
        self._listener: Listener | None = listener
        self._thread = _Thread()
        self._is_in_backward = False  # A checkpoint's own backward may be on another thread.
        self._stepping: set[int] = set()
        self._has_optimizer_hooks = False

    def install(self) -> None:
        compat.hide_from_dynamo(self._tell)
        self._watch_optimizers()
        self._watch_backward()
        self._watch_modules()
        self._watch_measurements()
        when_imported("transformers.generation.utils", self._watch_generate)
        when_imported("dsl_kernels.fusion.models", self._ignore_trials)

    def close(self) -> None:
        self._listener = None

    def _tell(self, event: str, *args: Any) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._listener and not (is_capturing or torch.jit.is_tracing()):
            getattr(self._listener, event)(*args)

    def _watch_optimizers(self) -> None:
        def before(optimizer: Optimizer, *_: Any) -> None:
            self._stepping.add(id(optimizer))
            self._tell("optimizer_began")

        def after(optimizer: Optimizer, *_: Any) -> None:
            if id(optimizer) in self._stepping:  # A subclass's step may call its base's.
                self._stepping.discard(id(optimizer))
                self._tell("optimizer_stepped", optimizer)

        @_around(Optimizer, "__init__")
        def make(original: Any, /, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if not self._has_optimizer_hooks:  # Only now, since `disable` imports Dynamo.
                self._has_optimizer_hooks = True
                register_optimizer_step_pre_hook(torch.compiler.disable(before))
                register_optimizer_step_post_hook(torch.compiler.disable(after))
            self._tell("optimizer_made")

    def _watch_backward(self) -> None:
        @_around(torch.autograd, "backward")
        def backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
            if is_compiling() or self._is_in_backward:
                return original(tensors, *args, **kwargs)
            self._is_in_backward = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False
            self._tell("backward_ended", tensors)
            if self._stepping:  # That was in an optimizer's closure, and the update follows.
                self._tell("optimizer_began")

    def _watch_modules(self) -> None:
        thread = self._thread

        def watched(module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.is_in_module or self._is_in_backward:
                return call(*args, **kwargs)
            self._tell("module_began", module, (args, kwargs))
            thread.is_in_module = True
            try:
                result = call(*args, **kwargs)
            finally:
                thread.is_in_module = False
            self._tell("module_ended", module, result)
            return result

        class Default:
            def __get__(self, module: nn.Module | None, owner: type) -> Any:
                if module is None or is_dynamo_compiling() or thread.is_in_module:
                    return None
                return _Untrue(watched, module, getattr(module, compat.PLAIN_CALL))

        @_around(nn.Module, "compile")
        def compile(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            own = vars(module)
            own[compat.COMPILED_CALL] = functools.partial(
                watched, module, own[compat.COMPILED_CALL]
            )

        setattr(nn.Module, compat.COMPILED_CALL, Default())
        _never_compile(watched, Default.__get__)

    def _watch_measurements(self) -> None:
        """The script's own would spoil ours."""

        @_around(torch.autograd.profiler.profile, "__init__")
        def make(original: Any, /, *args: Any, **kwargs: Any) -> None:
            self._tell("profiler_made")
            original(*args, **kwargs)

        def reset(original: Any, /, *args: Any, **kwargs: Any) -> None:
            memory.note_peaks()
            original(*args, **kwargs)

        for owner in torch.cuda, torch.cuda.memory, torch.accelerator:
            _around(owner, "reset_peak_memory_stats")(reset)

    def _ignore_trials(self, models: ModuleType) -> None:
        """`fuse` calls some layers to see what they compute, and does so on our side alone."""

        @_around(models.Fuser, "examine")
        def examine(original: Any, /, *args: Any) -> Any:
            with self._thread.looking_away():
                return original(*args)

    def _watch_generate(self, generation: ModuleType) -> None:
        thread = self._thread

        @_around(generation.GenerationMixin, "generate")
        def generate(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or thread.is_in_generate:
                return original(model, *args, **kwargs)
            look_away(model)
            self._tell("generate_began", model, (args, kwargs))
            with thread.looking_away():
                result = original(model, *args, **kwargs)
            self._tell("generate_ended", model, _new_tokens(model, result, args, kwargs))
            return result


def _new_tokens(model: Any, result: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A decoder's text starts with its prompt, and an encoder-decoder's with one token."""
    text = getattr(result, "sequences", result)
    if not isinstance(text, Tensor):
        return None
    if model.config.is_encoder_decoder:
        return text[..., 1:]
    given = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    return text[..., next((x.shape[-1] for x in given if isinstance(x, Tensor)), 0) :]


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts `wrapper(original, ...)` in the place of a function or a method."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, replacement)
        _never_compile(wrapper, replacement)

    return install


def _never_compile(*functions: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would compile these. It still compiles what they call."""

    def skip(dynamo: ModuleType) -> None:
        for each in functions:
            compat.look_up(compat.SKIP_ONE_FRAME)(each.__code__)

    when_imported("torch._dynamo", skip)
