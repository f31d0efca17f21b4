"""The RMS norms that stock's fused kernel never sees, on the torch side.

These calls have mixed dtypes, strided rows or a `Form`. Stock computes them on a copy of the input,
which the caller may then change. So in training our kernel also writes a copy, for its backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Buffer, Decline, Gradient, Gradients, LaunchRecord, Spec
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.norm import formula, launches
from dsl_kernels.ops.norm.formula import Form
from dsl_kernels.policy import norm as policy
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.policy.spec import Moot


def describe(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *form: Any,
) -> NormCall | Decline:
    """Only a direct call has `form`, the fields of a `Form`."""
    if isinstance(call := launches.describe(x, normalized_shape, weight), Decline):
        return call
    gradients = host.needed_gradients("xw", x, weight)
    call = replace(call, eps=launches.rms_eps(eps), gradients=gradients)
    if not form:
        is_general = call.strides or call.weight_dtype
        return (
            call if is_general else Decline(Moot("rms_norm handles contiguous inputs of one dtype"))
        )
    offset, rounds_first, out_dtype, _ = Form(*form)
    return replace(
        call,
        order=call.strides and policy.result_order(call.strides[: -call.dims]),
        out_dtype=None if out_dtype in (None, x.dtype) else host.dtype_name(out_dtype),
        weight_offset=float(offset),
        round_before_weight=bool(rounds_first),
    )


def describe_function(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **form: Any,
) -> NormCall | Decline:
    return describe(input, normalized_shape, weight, eps, *(Form(**form) if form else ()))


def launch_record(
    spec: Spec,
    call: NormCall,
    device: torch.device,
    x: Any,
    shape: Any,
    weight: Any = None,
    eps: Any = None,
    *form: Any,
) -> LaunchRecord:
    inputs = x, weight, None
    if not call.gradients:
        arguments, out = launches.forward(spec, call, device, inputs, (None, None))
        return LaunchRecord(arguments=arguments, results=[out])
    rstd, x_copy, weight_copy = Buffer.dense([call.matrix.rows], torch.float32), None, None
    if not (Form(*form).keeps_input and x.requires_grad):
        x_copy = Buffer(call.shape, call.matrix.dense_strides(), x.dtype, stands_for=x)
    if weight is not None:
        weight_copy = Buffer.dense(weight.shape, weight.dtype, stands_for=weight)
    copies = x_copy, weight_copy
    arguments, out = launches.forward(spec, call, device, inputs, (None, rstd), copies)
    options = call.dims, call.eps, call.weight_offset, call.gradients
    kept = Gradient(out), x_copy or x, weight_copy, rstd, *options
    gradients = Gradients(of=(x, weight), arguments=kept)
    return LaunchRecord(arguments=arguments, results=[out], gradients=gradients)


def describe_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dims: int,
    eps: float,
    offset: float,
    gradients: str,
) -> NormCall | Decline:
    if isinstance(
        call := describe(x, x.shape[-dims:], weight, eps, offset, False, grad.dtype), Decline
    ):
        return call
    return replace(call, gradients=gradients, grad_strides=host.strides_of(grad))


def backward_record(
    spec: Spec,
    call: NormCall,
    device: torch.device,
    grad: Tensor,
    x: Tensor,
    weight: Any,
    rstd: Any,
    *_: Any,
) -> LaunchRecord:
    return launches.backward(call, device, grad, x, None, host.contiguous(rstd), weight, results=2)


BACKWARD = rowwise.op(
    "general_rms_norm_backward",
    policy,
    call=NormCall,
    builder=launches.BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema="(Tensor grad, Tensor x, Tensor? weight, Tensor rstd, int dims, float eps, "
    "float weight_offset, str gradients) -> (Tensor?, Tensor?)",
    stock=formula.gradients,
)
OP = rowwise.op(
    "general_rms_norm",
    policy,
    call=NormCall,
    builder=launches.BUILDER,
    describe=describe,
    describe_function=describe_function,
    launch_record=launch_record,
    schema="(Tensor x, int[] normalized_shape, Tensor? weight, float? eps, float weight_offset, "
    "bool round_before_weight, ScalarType? out_dtype, bool keeps_input) -> Tensor",
    stock=lambda x, shape, weight, eps, *form: formula.result(x, shape, weight, eps, Form(*form)),
    backward=Backward(op=BACKWARD),
    overrides=("aten::rms_norm",),
    bypasses=("aten::_fused_rms_norm", "aten::_fused_rms_norm_backward"),
    dispatch_keys=("AutogradCUDA", "CUDA"),
    trials="dsl_kernels.ops.norm.benchmarks:GENERAL_RMS_NORM_TRIALS",
)
