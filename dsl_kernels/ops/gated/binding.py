"""`act(gate) * up` on the torch side: its two ops, and its direct function."""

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
    direct,
    misalignment,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.gated import formula
from dsl_kernels.policy import gated as policy
from dsl_kernels.policy.gated import ACTIVATIONS, Activation, GatedCall

BUILDER = "dsl_kernels.ops.gated.kernel:build"


def describe(
    gate: Tensor, up: Tensor, activation: Activation = "silu", keeps_inputs: bool = True
) -> GatedCall | Decline:
    """`keeps_inputs` says whether the code that this replaces keeps gate and up as they are."""
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        return Decline("gate and up must have one shape, dtype and device")
    return GatedCall(
        tuple(gate.shape),
        host.dtype_name(gate.dtype),
        activation,
        host.strides_of(gate),
        host.strides_of(up),
        aligned=not (misalignment(gate) or misalignment(up)),
        gradients=bool(host.needed_gradients("gu", gate, up)),
    )


def launch_record(
    spec: Spec,
    call: GatedCall,
    device: torch.device,
    gate: Any,
    up: Any,
    activation: Activation,
    keeps_inputs: bool,
) -> LaunchRecord:
    out, kept = Buffer(call.shape, call.result_strides, gate.dtype), [gate, up]
    if not (keeps_inputs and gate.requires_grad):  # For up's gradient, stock keeps only act(gate).
        kept = [Buffer.copy_of(each, call.result_strides) for each in kept]
    gradients = Gradients(of=(gate, up), arguments=(Gradient(out), *kept, activation))
    return LaunchRecord(
        arguments=((out,), (gate, up), call.sweep, LaunchRecord.STREAM),
        results=[out],
        gradients=gradients if call.gradients else None,
    )


def describe_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: Activation
) -> GatedCall | Decline:
    if isinstance(call := describe(gate, up, activation), Decline):
        return call
    aligned = call.aligned and not misalignment(grad)
    return replace(call, grad_strides=host.strides_of(grad), aligned=aligned)


def backward_record(spec: Spec, call: GatedCall, device: torch.device, *args: Any) -> LaunchRecord:
    results = tuple(Buffer(call.shape, call.result_strides, args[0].dtype) for _ in "gu")
    arguments = results, args[:3], call.backward_sweep, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results)


BACKWARD = rowwise.op(
    policy.BACKWARD,
    policy,
    call=GatedCall,
    builder=BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema="(Tensor grad, Tensor gate, Tensor up, str activation) -> (Tensor, Tensor)",
    stock=formula.gradients,
)
OP = rowwise.op(
    policy.FORWARD,
    policy,
    call=GatedCall,
    builder=BUILDER,
    features=policy.features,
    describe=describe,
    launch_record=launch_record,
    schema="(Tensor gate, Tensor up, str activation, bool keeps_inputs) -> Tensor",
    stock=lambda gate, up, activation, _: formula.gated_activation(gate, up, activation),
    backward=Backward(op=BACKWARD),
    benchmarks="dsl_kernels.ops.gated.benchmarks:cases",
    trials="dsl_kernels.ops.gated.benchmarks:TRIALS",
)
_run = direct(OP)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`act(gate) * up`, where `activation` is `"silu"`, `"gelu"` or `"gelu_tanh"`."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
        raise TypeError("gate and up must be tensors")
    result: Tensor = _run(gate, up, activation, True)
    return result
