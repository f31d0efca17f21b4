"""The backward of minimum and maximum on the torch side.

Each op meets two kinds of call. The dispatcher brings a forward call, `(a, b)`, which gets our
autograd node if the kernel is at hand. That node and the direct function bring `(grad, a, b)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor

from dsl_kernels import CallerError, Decline, Op, Spec, direct, register
from dsl_kernels.ops import host
from dsl_kernels.ops.minmax import backward, node, stock
from dsl_kernels.ops.minmax.stock import BOTH, Pair, Wanted
from dsl_kernels.policy import minmax as policy
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.runtime import compat


def signature(*tensors: Tensor, out: Pair | None = None, wanted: Wanted = BOTH) -> Hashable:
    if len(tensors) == 2:
        a, b = tensors
        if not (awaited := _awaited_gradients(a, b)):
            return None
        return awaited, a.shape, a.dtype, a.get_device(), b.shape, b.dtype, b.get_device()
    return backward.signature(tensors, out)


def describe(
    name: str, *tensors: Tensor, out: Pair | None = None, wanted: Wanted = BOTH
) -> MinMaxCall | Decline:
    if len(tensors) == 4:  # `explain` passes a direct call on as it was written.
        tensors, out = tensors[:3], cast("Pair | None", tensors[-1])
    a, b = tensors[-2:]
    if len(tensors) == 3:
        stock.check(name, tensors[0], a, b, out)
    elif out is not None or not _awaited_gradients(a, b):
        return Decline("no input needs a gradient, so there is no backward to serve")
    if not all(each.dtype == a.dtype for each in tensors):
        return Decline("the tensors differ in dtype")
    if any(each.device != a.device for each in tensors):
        return Decline("the tensors are on different devices")
    if (shape := stock.broadcast_shape(a, b)) is None:
        return Decline("the shapes do not broadcast")
    if len(tensors) == 2:
        return MinMaxCall(
            shape, host.dtype_name(a.dtype), awaited_gradients=_awaited_gradients(a, b)
        )
    return backward.describe(tensors, out or (None, None))


def bind(kernel: Callable[..., Any], spec: Spec, call: MinMaxCall, device: torch.device) -> Any:
    rules, run_backward = RULES[spec.op], backward.bind(kernel, spec, call, device)

    def launch(*tensors: Tensor, out: Pair | None = None, wanted: Wanted = BOTH) -> Any:
        if len(tensors) == 3:
            return run_backward(tensors, out, wanted)
        a, b = tensors
        try:
            return node.record(a, b, rules)
        except Exception as error:
            # Saved-tensor hooks ran, and no kernel of ours. A checkpoint stops by raising there.
            raise CallerError from error

    return launch


def _awaited_gradients(a: Tensor, b: Tensor) -> int:
    return a.requires_grad + b.requires_grad if torch.is_grad_enabled() else 0


def _op(extremum: str, alias: str) -> Op:
    name = f"{extremum}_backward"
    return Op(
        name=name,
        call=MinMaxCall,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        builder="dsl_kernels.ops.minmax.kernel:build",
        signature=signature,
        describe=functools.partial(describe, name),
        bind=bind,
        stock=functools.partial(stock.gradients, name),
        overrides=(f"aten::{extremum}",),
        aliases=(alias,),
        dispatch_keys=("AutogradCUDA",),
        benchmarks=f"dsl_kernels.ops.minmax.benchmarks:{extremum}_cases",
        needs=(compat.AUTOGRAD_NODES,),
    )


MINIMUM, MAXIMUM = register(_op("minimum", "min")), register(_op("maximum", "max"))

RULES = {
    MINIMUM.name: node.Rules(torch.minimum, direct(MINIMUM)),
    MAXIMUM.name: node.Rules(torch.maximum, direct(MAXIMUM)),
}
