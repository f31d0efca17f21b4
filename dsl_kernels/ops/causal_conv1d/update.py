"""The convolution's one-token update on the torch side."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec
from dsl_kernels.ops import host
from dsl_kernels.ops.causal_conv1d import formula, operands
from dsl_kernels.policy import causal_conv1d as policy
from dsl_kernels.policy.causal_conv1d import UpdateCall
from dsl_kernels.policy.causal_conv1d.arguments import Update


def describe(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = False
) -> UpdateCall | Decline:
    if problem := (
        operands.shape_problem(x, weight, bias)
        or operands.state_problem(x, state, weight)
        or operands.mixing_problem(x, weight, bias, state)
    ):
        return Decline(problem)
    if x.shape[2] != 1:
        return Decline("the kernel takes one token of each sequence")
    if state.dtype != x.dtype:
        return Decline("x and the state must have one dtype")
    (batch, channels, kept), dtype = state.shape, host.dtype_name(x.dtype)
    weight_dtype = operands.weight_dtype(x, weight)
    return UpdateCall(batch, channels, dtype, weight.shape[1], kept, silu, weight_dtype)


def launch_record(
    spec: Spec,
    call: UpdateCall,
    device: torch.device,
    x: Any,
    state: Any,
    weight: Any,
    bias: Any,
    silu: bool,
) -> LaunchRecord:
    out: Any = Buffer.dense(x.shape, x.dtype)
    written: Any = Buffer.dense(state.shape, state.dtype, into=state)
    parameters = operands.parameters(weight, bias)
    update = Update(operands.operand(x), written, out, parameters, call.batch, call.channels)
    return LaunchRecord(arguments=(update, LaunchRecord.STREAM), results=[out])


OP = Op(
    name=policy.UPDATE,
    call=UpdateCall,
    decide=policy.decide_update,
    grid=policy.update_grid,
    builder=operands.BUILDER,
    describe=describe,
    launch_record=launch_record,
    transparent=True,
    schema="(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, bool silu) -> Tensor",
    stock=formula.update,
    benchmarks="dsl_kernels.ops.causal_conv1d.benchmarks:update_cases",
    features=policy.update_features,
    trials="dsl_kernels.ops.causal_conv1d.benchmarks:UPDATE_TRIALS",
)
