"""Fuses every model that a job builds. A module is fused at its first call, when it is complete."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from dsl_kernels.fusion import code, patches
from dsl_kernels.fusion.models import Fuser
from dsl_kernels.fusion.report import Layer, Report
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import tensors


def fuse_every_model() -> Callable[[], Report]:
    """Fuses every module built after this call. Returns a function that gives the report so far."""
    watcher = _Watcher()
    register_module_module_registration_hook(watcher.on_registration)
    return lambda: Report.of(watcher.layers)


class _Watcher:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._fuser, self._lock = Fuser(), threading.RLock()
        self._seen = WeakValueDictionary[int, nn.Module]()
        self._waiting = WeakValueDictionary[int, nn.Module]()

    def on_registration(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if is_dynamo_compiling():
            return
        for module in parent, *(() if child is None else child.modules()):
            if id(module) not in self._seen and code.has_users_forward(module):
                self._seen[id(module)] = module
                if "forward" not in vars(module):
                    self._await_first_call(module)

    def _await_first_call(self, module: nn.Module) -> None:
        def on_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self.fused_forward(module)(*args, **kwargs)

        self._waiting[id(module)] = module
        patches.install(module, "forward", patches.method_patch(module, "forward", on_call))

    def fused_forward(self, module: nn.Module) -> Any:
        """Fuses the module if it is still waiting, and returns the `forward` to call.

        This can run many times, since a wrapper may keep the first-call patch that leads here.
        """
        with self._lock:
            if id(module) in self._waiting:
                if not tensors.are_plain(()) or compat.under_transform():
                    return patches.original_method(module, "forward")
                del self._waiting[id(module)]
                self.layers += self._fuser.fuse_module(module)
        return patches.current_method(module, "forward")


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(_Watcher.fused_forward)
