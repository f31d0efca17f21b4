"""The convolution on the torch side: its two ops."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Spec,
    misalignment,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.causal_conv1d import formula, operands
from dsl_kernels.ops.causal_conv1d.operands import operand
from dsl_kernels.policy import causal_conv1d as policy
from dsl_kernels.policy.causal_conv1d import ConvCall
from dsl_kernels.policy.causal_conv1d.arguments import BackwardCall, Call, Operand, Parameters


def describe(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    silu: bool = False,
) -> ConvCall | Decline:
    given = x, weight, bias, seq_idx
    if problem := operands.shape_problem(*given) or operands.mixing_problem(*given):
        return Decline(problem)
    if seq_idx is not None and seq_idx.dtype != torch.int32:
        return Decline("seq_idx must be int32")
    batch, channels, length = x.shape
    return ConvCall(
        batch,
        channels,
        length,
        host.dtype_name(x.dtype),
        width=weight.shape[1],
        layout=policy.layout_for(channels, operands.strides(x), x.element_size()),
        silu=silu,
        bias=bias is not None,
        packed=seq_idx is not None,
        weight_dtype=operands.weight_dtype(x, weight),
        gradients=host.needed_gradients("xwb", x, weight, bias),
    )


def launch_record(
    spec: Spec,
    call: ConvCall,
    device: torch.device,
    x: Any,
    weight: Any,
    bias: Any,
    seq_idx: Any,
    silu: bool,
) -> LaunchRecord:
    out = Buffer(call.shape, call.strides, x.dtype)
    arguments = _call(spec, call, device, out, x, weight, bias, seq_idx), LaunchRecord.STREAM
    if not call.gradients:
        return LaunchRecord(arguments=arguments, results=[out])
    # Stock keeps x and the weight, unless it converts the weight. It keeps nothing else.
    own_weight = Buffer.copy_of(weight) if call.weight_dtype else weight
    copies = (each if each is None else Buffer.copy_of(each) for each in (bias, seq_idx))
    kept = Gradient(out), x, own_weight, *copies, silu, call.gradients
    gradients = Gradients(of=(x, weight, bias), arguments=kept)
    return LaunchRecord(arguments=arguments, results=[out], gradients=gradients)


def describe_backward(grad: Tensor, x: Tensor, *rest: Any) -> ConvCall | Decline:
    if isinstance(call := describe(x, *rest[:-1]), Decline):
        return call
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        return Decline("the gradient does not fit the input")
    return replace(call, gradients=rest[-1])


def backward_record(
    spec: Spec, call: ConvCall, device: torch.device, grad: Any, x: Any, weight: Any, *rest: Any
) -> LaunchRecord:
    dx = Buffer(call.shape, call.strides, x.dtype)
    forward = _call(spec, call, device, dx, x, weight, *rest[:2])

    def of_parameters(dtype: torch.dtype, *rows: int) -> list[Any]:
        shapes = (*rows, call.channels, call.width), (*rows, call.channels)
        w, b = (Buffer.dense(shape, dtype) for shape in shapes)
        return rowwise.if_needed(call.gradients, w=w, b=b)

    parts = Parameters(*of_parameters(torch.float32, call.batch * forward.plan.spans))
    gradients = of_parameters(weight.dtype)
    back = BackwardCall(_readable(call, grad), parts, Parameters(*gradients))
    results = [*rowwise.if_needed(call.gradients, x=dx), *gradients]
    return LaunchRecord(arguments=(forward, back, LaunchRecord.STREAM), results=results)


def _call(
    spec: Spec,
    call: ConvCall,
    device: torch.device,
    out: Buffer,
    x: Any,
    weight: Any,
    bias: Any,
    seq_idx: Any,
) -> Call:
    parameters, plan = (
        operands.parameters(weight, bias),
        policy.plan(spec.op, call, host.gpu(device)),
    )
    return Call(_readable(call, x), operand(out), parameters, host.contiguous(seq_idx), plan)


def _readable(call: ConvCall, x: Any) -> Operand:
    is_ready = call.can_read(operands.strides(x), is_aligned=not misalignment(x))
    return operand(x if is_ready else Buffer.copy_of(x, call.strides))


BACKWARD = rowwise.op(
    policy.BACKWARD,
    policy,
    call=ConvCall,
    builder=operands.BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema="(Tensor grad, Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, bool silu, "
    "str gradients) -> (Tensor?, Tensor?, Tensor?)",
    stock=formula.gradients,
)
OP = rowwise.op(
    policy.FORWARD,
    policy,
    call=ConvCall,
    builder=operands.BUILDER,
    describe=describe,
    launch_record=launch_record,
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, bool silu) -> Tensor",
    stock=formula.causal_conv1d,
    backward=Backward(op=BACKWARD),
    benchmarks="dsl_kernels.ops.causal_conv1d.benchmarks:cases",
    features=policy.features,
    trials="dsl_kernels.ops.causal_conv1d.benchmarks:TRIALS",
)
