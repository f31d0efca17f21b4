"""Functions that call an op's kernels without going through the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import switches, tensors
from dsl_kernels.runtime.op import Op

NOT_PLAIN = Decline("the call is traced or transformed, needs gradients, or has unusual tensors")


def direct(op: Op, *, traced: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """A function that runs `op`'s kernel where one applies, and `op.stock` elsewhere.

    It needs no `enabled()` block, and obeys `disabled()`. A kernel is invisible to autograd and
    to tracers, so calls that involve either go to `traced` if it is given: a custom op whose body
    is `direct(op)`. Eager calls do not pay for that custom op.
    """
    router = switches.router_of(op)
    signature, stock = router.signature, op.stock
    not_plain = router.decline(NOT_PLAIN).tally

    def function(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return (traced or stock)(*args, **kwargs)
        inputs = [*tensors.among(args, kwargs)]
        transformed = tensors.under_transform()
        if transformed or not tensors.are_plain(inputs) or _need_gradients(inputs):
            if traced and not transformed:
                return traced(*args, **kwargs)
            tally = not_plain
        elif router.off:
            return stock(*args, **kwargs)
        else:
            route = None
            try:
                key = signature(*args, **kwargs)
                route = router.routes.get(key) or router.learn(key, args, kwargs)
                if route.launch is not None:
                    result = route.launch(*args, **kwargs)
                    route.tally.count += 1
                    return result
            except Exception as error:
                return router.rescue(error, route, functools.partial(stock, *args, **kwargs))
            tally = route.tally
        if not (router.off or (router.hooked and _reaches_hook(op, inputs))):
            tally.count += 1
        return stock(*args, **kwargs)

    function.__name__ = function.__qualname__ = op.name
    return function


def _need_gradients(inputs: list[torch.Tensor]) -> bool:
    for tensor in inputs:
        if tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


def _reaches_hook(op: Op, inputs: list[torch.Tensor]) -> bool:
    """Whether stock will come to our hook, which counts the call itself."""
    return bool(op.overrides) and any(tensor.device.type == op.device for tensor in inputs)
