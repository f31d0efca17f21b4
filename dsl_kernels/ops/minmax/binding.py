"""The backward of minimum and maximum on the torch side, as two ops for each.

The forward op has no kernel. It takes `(a, b)` from the dispatcher, and attaches our autograd node
to stock's result. That node and the direct function call the backward op with `(grad, a, b)`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Computed,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    register,
)
from dsl_kernels.ops import host
from dsl_kernels.ops.minmax import backward, formula
from dsl_kernels.policy import minmax as policy
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.policy.spec import Moot


def signature(a: Tensor, b: Tensor) -> Hashable:
    if not (awaited := _awaited_gradients(a, b)):
        return None
    return (
        awaited,
        a.requires_grad,
        a.shape,
        a.dtype,
        a.get_device(),
        b.shape,
        b.dtype,
        b.get_device(),
    )


def describe(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> MinMaxCall | Decline:
    """Describes the future backward call, as far as the forward's arguments determine it."""
    if out is not None or not (awaited := _awaited_gradients(a, b)):
        return Decline(Moot("no input needs a gradient, so there is no backward to serve"))
    if mismatch := backward.mismatch(a, b):
        return mismatch
    if (shape := formula.broadcast_shape(a, b)) is None:
        return Decline("the shapes do not broadcast")
    return MinMaxCall(shape, host.dtype_name(a.dtype), awaited_gradients=awaited)


def launch_record(
    forward: Any, spec: None, call: MinMaxCall, device: torch.device, a: Tensor, b: Tensor
) -> LaunchRecord:
    out, wanted = Computed(forward, a, b), (a.requires_grad, b.requires_grad)
    gradients = Gradients(of=(a, b), arguments=(Gradient(out), a, b, None, wanted), order=(b, a))
    return LaunchRecord(results=[out], gradients=gradients)


def _awaited_gradients(a: Tensor, b: Tensor) -> int:
    return a.requires_grad + b.requires_grad if torch.is_grad_enabled() else 0


def _backward_op(extremum: str) -> Op:
    name = f"{extremum}_backward"
    return Op(
        name=name,
        call=MinMaxCall,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        builder="dsl_kernels.ops.minmax.kernel:build",
        signature=backward.signature,
        describe=functools.partial(backward.describe, name),
        launch_record=backward.launch_record,
        stock=functools.partial(formula.gradients, name),
        benchmarks=f"dsl_kernels.ops.minmax.benchmarks:{extremum}_cases",
    )


def _forward_op(extremum: str, alias: str, backward_op: Op) -> Op:
    return Op(
        name=f"{extremum}_forward",
        call=MinMaxCall,
        features=policy.features,
        trials=f"dsl_kernels.ops.minmax.trials:{extremum.upper()}",
        signature=signature,
        transparent=True,
        describe=describe,
        launch_record=functools.partial(launch_record, getattr(torch, extremum)),
        stock=getattr(torch, extremum),
        backward=Backward(op=backward_op, call=lambda call: call),
        overrides=(f"aten::{extremum}",),
        aliases=(alias,),
        dispatch_keys=("AutogradCUDA",),
    )


MINIMUM, MAXIMUM = _backward_op("minimum"), _backward_op("maximum")
MINIMUM_FORWARD = register(_forward_op("minimum", "min", MINIMUM))
MAXIMUM_FORWARD = register(_forward_op("maximum", "max", MAXIMUM))
