"""Functions that call an op's kernels without going through the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import checkpoints, switches, tensors
from dsl_kernels.runtime.dispatch.router import KernelUnavailable, Route, Router
from dsl_kernels.runtime.op import Op

NOT_PLAIN = Decline("the call is traced or transformed, needs gradients, or has unusual tensors")
_TRACEABLE_TYPES = (torch.Tensor, torch.nn.Parameter, compat.FakeTensor, compat.FunctionalTensor)


def direct(
    op: Op,
    *,
    traced: Callable[..., Any] | None = None,
    use_profile: bool = True,
    fallback: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """A function that runs `op`'s kernel where one applies, and `op.stock` elsewhere.

    It needs no `enabled()` block, and obeys `disabled()`. A kernel is invisible to autograd and
    to tracers, so calls that involve either go to `traced` if it is given: a custom op whose body
    is `direct(op)`. Eager calls do not pay for that custom op. An op that declares a backward
    serves eager calls that need gradients itself.

    With `use_profile=False`, the rules of the card's profile never leave a call to `op.stock`. Use
    it for a custom op that was checked against the profile when its graph was compiled, and whose
    fallback is slow. `fallback`, if given, replaces `op.stock`.
    """
    router, stock = switches.router_of(op), fallback or op.stock
    if obstacle := compat.obstacle(op):
        return _only_stock(router, obstacle, stock)
    stock_is_hooked = getattr(stock, "__name__", None) in op.overridden_names
    is_differentiable = op.backward is not None

    def function(*args: Any, **kwargs: Any) -> Any:
        inputs = tensors.among(args, kwargs)
        transformed = compat.under_transform()
        compiling = is_dynamo_compiling()
        route: Route | None
        if (
            compiling
            or transformed
            or not tensors.are_plain(inputs)
            or (not is_differentiable and tensors.need_gradients(inputs))
        ):
            if traced and not transformed and _suit_custom_op(inputs):
                return traced(*args, **kwargs)
            if compiling:
                return stock(*args, **kwargs)
            route = router.decline(NOT_PLAIN)
        elif router.off and not router.has_pins:
            return stock(*args, **kwargs)
        else:
            route = None
            try:
                if is_differentiable:
                    route = checkpoints.route(router, not router.off, args, kwargs, use_profile)
                else:
                    route = router.find(args, kwargs, use_profile)[1]
                if route.launch is not None:
                    result = route.launch(*args, **kwargs)
                    route.tally.count += 1
                    return result
            except Exception as error:
                return router.rescue(error, route, functools.partial(stock, *args, **kwargs))
        hook_will_count = (
            stock_is_hooked and router.hooked and any(t.device.type == op.device for t in inputs)
        )
        if not (router.off or hook_will_count):
            route.tally.count += 1
        return stock(*args, **kwargs)

    function.__name__ = function.__qualname__ = op.name
    return function


def _only_stock(router: Router, obstacle: Decline, stock: Callable[..., Any]) -> Callable[..., Any]:
    """The direct function on a PyTorch that lacks something which the op needs."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if not (is_dynamo_compiling() or router.off):
            on_device = any(t.device.type == router.op.device for t in tensors.among(args, kwargs))
            if router.switch.strict and on_device:
                raise KernelUnavailable(obstacle.reason)
            compat.warn_of(obstacle)
            router.decline(obstacle).tally.count += 1
        return stock(*args, **kwargs)

    function.__name__ = function.__qualname__ = router.op.name
    return function


def _suit_custom_op(inputs: list[torch.Tensor]) -> bool:
    """Whether a custom op can take these tensors.

    A sparse tensor, or a subclass such as DTensor, has rules only for stock's ops.
    """
    return all(
        type(tensor) in _TRACEABLE_TYPES and tensor.layout == torch.strided and not tensor.is_nested
        for tensor in inputs
    )
