"""Fuses every model that a job builds. A module is fused at its first call, when it is complete.

Until then it *waits*, if its code or a child's has the words of a pattern. Nothing is done to any
other module.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as registrations

from dsl_kernels.fusion import code, patches, sites, slots
from dsl_kernels.fusion.decoding import loop
from dsl_kernels.fusion.models import Fuser
from dsl_kernels.fusion.patches import Patch
from dsl_kernels.fusion.report import Layer, Report
from dsl_kernels.runtime import compat


def fuse_every_model() -> Callable[[], Report]:
    """Fuses every module built after this call. Returns a function that gives the report so far."""
    slots.watch_the_compiler()  # It imports Dynamo, which is best not done while a model is built.
    watcher = _Watcher()
    registrations.register_module_module_registration_hook(watcher.on_registration)
    registrations.register_module_parameter_registration_hook(watcher.on_registration)
    registrations.register_module_buffer_registration_hook(watcher.on_registration)
    return lambda: Report.of(watcher.layers)


class _Watcher:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._fuser, self._lock = Fuser(), threading.RLock()
        self._seen = WeakValueDictionary[int, nn.Module]()

    def on_registration(self, parent: nn.Module, name: str, member: Any) -> None:
        if is_dynamo_compiling():
            return
        loop.serve(parent)
        children = list(member.modules()) if isinstance(member, nn.Module) else []
        for module in *children, parent:
            if id(module) in self._seen or not code.has_users_forward(module):
                continue
            # A parent waits too, since a wrapper or a Hub kernel may hide the child's `forward`.
            is_parent = module is parent and any(map(self._is_waiting, children))
            if is_parent or self._fuser.finder.is_hinted(module):
                self._seen[id(module)] = module
                if not patches.is_patched(module):
                    slots.assign(module, "forward", self._forward)

    def _is_waiting(self, module: nn.Module) -> bool:
        return self._forward in slots.assigned(module)

    def _forward(self, module: nn.Module) -> Any:
        """A waiting module's `forward`. One that will not be patched is never seen to be."""
        original = slots.original_of(type(module), "forward")
        if not _may_fuse_now():
            return MethodType(original, module)
        if "forward" not in self._fuser.examine(module).edits:
            return self._fused_forward(module, original)

        # The caller may be about to wrap it, and not to call it.
        def first_call(patch: Patch, module: nn.Module, args: Any, kwargs: Any) -> Any:
            return self._fused_forward(module, original)(*args, **kwargs)

        return MethodType(
            patches.method_for(module, "forward", Patch(original, first_call)), module
        )

    def _fused_forward(self, model: nn.Module, original: Any) -> Any:
        """Fuses what is waiting in the model. Returns its class's `forward`, patched if it is."""
        with self._lock:
            if self._is_waiting(model) and _may_fuse_now():
                waiting = [each for each in model.named_modules() if self._is_waiting(each[1])]
                for name, module in waiting:
                    layers = self._fuser.fuse_module(module)
                    self.layers += (replace(layer, name=name) for layer in layers)
                for _, module in waiting:
                    self._fuser.follow_the_hub(module)
        return MethodType(patches.current(model, original), model)


def _may_fuse_now() -> bool:
    is_traced = nn.Module.__call__ is not compat.MODULE_CALLS["__call__"] or compat.is_compiling()
    return sites.is_ordinary_thread() and not is_traced


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(_Watcher._forward)
    compat.hide_from_dynamo(_Watcher._fused_forward)
