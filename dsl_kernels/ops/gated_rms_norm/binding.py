"""The gated RMS norm on the torch side: its two ops, and its direct function."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Buffer, Decline, Gradient, Gradients, LaunchRecord, Spec, direct
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.gated_rms_norm import formula
from dsl_kernels.ops.gated_rms_norm.formula import Form
from dsl_kernels.policy import gated_rms_norm as policy
from dsl_kernels.policy.gated_rms_norm import GatedNormCall
from dsl_kernels.policy.gated_rms_norm.arguments import BackwardCall, Call, Input, Results
from dsl_kernels.policy.rows.arguments import RowPlan

BUILDER = "dsl_kernels.ops.gated_rms_norm.kernels:build"


def describe(x: Tensor, gate: Tensor, weight: Tensor, *options: Any) -> GatedNormCall | Decline:
    """`options` are the fields of a `Form`."""
    if problem := _shape_problem(x, gate, weight):
        return Decline(problem)
    if not x.device == gate.device == weight.device:
        return Decline("the tensors must all be on one device")
    form = Form(*options)
    others = gate.dtype, weight.dtype, form.out_dtype or x.dtype
    names = [None if each == x.dtype else host.dtype_name(each) for each in others]
    return GatedNormCall(
        tuple(x.shape),
        host.dtype_name(x.dtype),
        form.groups,
        form.gate_first,
        gate_dtype=names[0],
        weight_dtype=names[1],
        out_dtype=names[2],
        gradients=host.needed_gradients("xgw", x, gate, weight),
    )


def describe_function(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, **form: Any
) -> GatedNormCall | Decline:
    return describe(x, gate, weight, *Form(eps, **form))


def launch_record(
    spec: Spec,
    call: GatedNormCall,
    device: torch.device,
    x: Any,
    gate: Any,
    weight: Any,
    *options: Any,
) -> LaunchRecord:
    form, plan = Form(*options), policy.forward_plan(call, host.gpu(device), spec.arch)
    out: Any = Buffer.dense(call.shape, form.out_dtype or x.dtype)
    copies: list[Any] = [None, None]
    gradients = None
    if call.gradients:  # Stock keeps an input only for the sake of certain gradients.
        if not (form.keeps_inputs and x.requires_grad and gate.requires_grad):
            copies = [Buffer.dense(call.shape, each.dtype, stands_for=each) for each in (x, gate)]
        own_weight = weight if x.requires_grad else Buffer.copy_of(weight)
        kept = copies[0] or x, copies[1] or gate, own_weight, *form[:3], call.gradients
        gradients = Gradients(of=(x, gate, weight), arguments=(Gradient(out), *kept))
    arguments = _call(call, plan, x, gate, weight, form.eps), Results(out, *copies)
    return LaunchRecord(
        arguments=(*arguments, LaunchRecord.STREAM), results=[out], gradients=gradients
    )


def describe_backward(grad: Tensor, x: Tensor, *rest: Any) -> GatedNormCall | Decline:
    gate, weight, eps, groups, gate_first, gradients = rest
    if isinstance(call := describe(x, gate, weight, eps, groups, gate_first, grad.dtype), Decline):
        return call
    if grad.shape != x.shape:
        return Decline("the gradient does not fit the input")
    return replace(call, gradients=gradients)


def backward_record(
    spec: Spec, call: GatedNormCall, device: torch.device, grad: Any, *rest: Any
) -> LaunchRecord:
    (x, gate, weight, eps), plan = rest[:4], policy.backward_plan(call, host.gpu(device))
    new: list[Any] = [Buffer.dense(each.shape, each.dtype) for each in (x, gate, weight)]
    results: list[Any] = rowwise.if_needed(call.gradients, x=new[0], g=new[1], w=new[2])
    parts: Any = results[2] and Buffer.dense((plan.grid >> plan.block_bits, plan.n), torch.float32)
    back = BackwardCall(_input(call, grad), new[0], new[1], parts, results[2])
    arguments = _call(call, plan, x, gate, weight, eps), back, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


def _call(call: GatedNormCall, plan: RowPlan, x: Any, gate: Any, weight: Any, eps: float) -> Call:
    return Call(
        _input(call, x), _input(call, gate), host.contiguous(weight), eps, call.groups, plan
    )


def _input(call: GatedNormCall, x: Any) -> Input:
    """`x` where it lies, or a contiguous copy if no kernel can find its rows."""
    if (rows := call.matrix.locate(host.strides_of(x))) is None:
        x, rows = Buffer.copy_of(x), call.matrix.locate(None)
    assert rows is not None
    return Input(x, rows)


def _shape_problem(x: Tensor, gate: Tensor, weight: Tensor) -> str | None:
    if x.ndim == 0 or gate.shape != x.shape or tuple(weight.shape) != (x.shape[-1],):
        return "x and the gate must have one shape, and the weight their last dimension"
    return None


BACKWARD = rowwise.op(
    policy.BACKWARD,
    policy,
    call=GatedNormCall,
    builder=BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema="(Tensor grad, Tensor x, Tensor gate, Tensor weight, float eps, int groups, "
    "bool gate_first, str gradients) -> (Tensor?, Tensor?, Tensor?)",
    stock=formula.gradients,
)
OP = rowwise.op(
    policy.FORWARD,
    policy,
    call=GatedNormCall,
    builder=BUILDER,
    describe=describe,
    describe_function=describe_function,
    launch_record=launch_record,
    schema="(Tensor x, Tensor gate, Tensor weight, float eps, int groups, bool gate_first, "
    "ScalarType? out_dtype, bool keeps_inputs) -> Tensor",
    stock=lambda x, gate, weight, *form: formula.result(x, gate, weight, Form(*form)),
    backward=Backward(op=BACKWARD),
    benchmarks="dsl_kernels.ops.gated_rms_norm.benchmarks:cases",
    features=policy.features,
    trials="dsl_kernels.ops.gated_rms_norm.benchmarks:TRIALS",
)
_run = direct(OP)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    groups: int = 1,
    gate_first: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rms_norm(x) * weight * silu(gate)`, or `rms_norm(x * silu(gate)) * weight` if `gate_first`.

    The last dimension is normalised in `groups` equal parts. The result has `out_dtype`, or x's.
    """
    tensors = x, gate, weight
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in tensors):
        raise TypeError("x, gate and weight must be floating-point tensors")
    if problem := _shape_problem(*tensors):
        raise ValueError(f"{problem}, but the shapes are {[list(each.shape) for each in tensors]}")
    if groups < 1 or x.shape[-1] % groups:
        raise ValueError(f"{groups} groups do not divide a last dimension of {x.shape[-1]}")
    result: Tensor = _run(*tensors, *Form(float(eps), groups, bool(gate_first), out_dtype))
    return result
