"""The dispatcher ops that the runtime defines itself, so that the native hook can serve them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import hooks, tensors
from dsl_kernels.runtime.dispatch.mirrors import Mirror
from dsl_kernels.runtime.dispatch.router import Router
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.native.library import Library

made: list[OwnOp] = []
"""Those that the native hook can serve. The dispatcher may call one until the process ends."""


class OwnOp:
    """A Python kernel that answers the native hook's questions, once that is on top of it."""

    def __init__(self, router: Router, serve: Callable[..., Any]) -> None:
        self.router = router
        self.mirror: Mirror | None = None
        self._asked_for: object = None

        def kernel(*args: Any) -> Any:
            mirror = self.mirror
            question = mirror.take_question() if mirror and mirror.open_questions else None
            result = serve(*args)
            if mirror is None:
                self.ask_for_native()
            elif question is not None and mirror.is_on():
                inputs = tensors.among(args, {})
                if tensors.are_plain(inputs) and self.may_be_routed(inputs):
                    mirror.give(question, args, {})
            return result

        self.kernel = kernel
        if not compat.obstacle(router.op, compat.HOOKS):
            compat.hide_from_dynamo(kernel)
            if router.op.transparent:
                made.append(self)
                hooks.await_native(self)

    def may_be_routed(self, inputs: list[torch.Tensor]) -> bool:
        return self.router.op.backward is not None or not tensors.need_gradients(inputs)

    def ask_for_native(self) -> None:
        """Direct calls need no switch, so the first that runs a kernel asks for the native hook."""
        router = self.router
        if self._asked_for is not router.routes and router.has_launched:
            self._asked_for = router.routes
            may_build = router.switch.compile != "never"
            supply.request(router.environment(), hooks.go_native, may_build=may_build)
            hooks.go_native()

    def go_native(self, library: Library) -> None:
        raise NotImplementedError
