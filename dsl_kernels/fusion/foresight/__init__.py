"""Tells the runtime which kernels a fused model is about to need, so that they compile together.

It is asked only when the job has to wait for a compile, so a warm job pays nothing. None of the
model's code runs. A wrong guess costs a spare core some seconds, and changes no route.

    outlook  what is known of the pass that is running
    calls    the calls that each kind of layer makes in such a pass
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from dsl_kernels import Decline, Spec
from dsl_kernels.fusion import sites
from dsl_kernels.fusion.foresight import calls, outlook
from dsl_kernels.fusion.foresight.calls import Call
from dsl_kernels.fusion.foresight.outlook import Outlook
from dsl_kernels.fusion.report import Layer
from dsl_kernels.runtime import compat, registry
from dsl_kernels.runtime.dispatch import devices, profiles, switches, torch_overrides
from dsl_kernels.runtime.resolving import ahead
from dsl_kernels.runtime.resolving.ahead import Needed
from dsl_kernels.runtime.settings import Environment

_layers = WeakIdKeyDictionary()
"""What has been fused in each module's own code."""
_models = WeakIdKeyDictionary()
"""What `fuse` was given."""


def note_layers(module: nn.Module, layers: Sequence[Layer]) -> None:
    _layers.pop(module, None)
    if fused := [each for each in layers if each.is_fused]:
        _layers[module] = fused


def note_model(model: nn.Module) -> None:
    _models[model] = None


def forget(module: nn.Module) -> None:
    _layers.pop(module, None)
    _models.pop(module, None)


def generating(model: Any, text: Any, config: Any) -> AbstractContextManager[None]:
    """For a call of `generate`, whose steps of one token will follow the prompt's pass."""

    def steps() -> Iterator[Call]:
        step = Outlook.of(model, model.device, batch=len(text), length=1, past=text.shape[-1])
        yield from calls.of_sampling(model, step, config)
        for mask in "bool", None:  # Learning a step runs it both with a mask and without.
            yield from _calls_of(model, replace(step, mask=mask))

    return expecting(steps, model.device)


def expecting(
    find: Callable[[], Iterable[Call]], device: torch.device
) -> AbstractContextManager[None]:
    """For a block that will make the calls that `find` gives. Only a wait in it calls `find`."""
    return ahead.consulting(lambda awaited: _kernels_of(find(), device))


def _kernels_of(found: Iterable[Call], device: torch.device) -> Iterator[Needed]:
    """The kernels that routing would give these calls."""
    environment = Environment.read()
    if _is_watched() or isinstance(card := devices.card(device), Decline):
        return
    for name, call, is_direct in dict.fromkeys(found):
        op = registry.ops.get(name)
        if op and (is_direct or switches.would_hook(op)) and not torch_overrides.veto(op):
            kernels = profiles.kernels(op, call, card, environment, use_rules=not is_direct)
            yield from () if isinstance(kernels, Decline) else kernels


def _foresee(awaited: Spec | None) -> Iterator[Needed]:
    """A call waits within a model's pass. A switch waits before any, so a pass is guessed."""
    if not (_models or _layers) or _is_watched():
        return
    seen = [outlook.running(awaited)] if awaited else map(outlook.guessed, list(_models))
    for model, known in filter(None, seen):
        if any(each in _models or each in _layers for each in model.modules()):
            yield from _kernels_of(_calls_of(model, known), known.device)


def _is_watched() -> bool:
    """A tracer would take our look at the model for part of its pass, and only on a cold start."""
    return not sites.is_ordinary_thread() or compat.is_compiling()


def _calls_of(model: nn.Module, known: Outlook) -> Iterator[Call]:
    """A module's own come after its children's, as a gate follows the projections."""
    seen = set[int]()

    def visit(module: nn.Module) -> Iterator[Call]:
        if id(module) in seen or compat.is_compiled(module):  # Inductor has the compiled ones.
            return
        seen.add(id(module))
        for child in module.children():
            yield from visit(child)
        with ahead.tolerating_faults():
            yield from calls.of_module(module, _layers.get(module, ()), known)

    return visit(model)


ahead.seers.append(_foresee)
