"""The decoding step that overwrites its state, on the torch side."""

from __future__ import annotations

from typing import Any

import torch

from dsl_kernels import Buffer, Decline, LaunchRecord, Spec, misalignment, register
from dsl_kernels.ops.delta_rule import binding, formula, operands
from dsl_kernels.ops.delta_rule.formula import Arguments
from dsl_kernels.policy import delta_rule as policy
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.delta_rule.arguments import States


def arguments(given: Arguments, a_log: Any = None, dt_bias: Any = None) -> tuple[Any, ...]:
    """The step's arguments, given the forward's."""
    return *given[:7], given.normalises, given.erases, given.values_first, a_log, dt_bias


def describe(*args: Any) -> DeltaCall | Decline:
    given: Any = formula.as_forward(*args)
    state, rates = given.initial_state, [each for each in args[-2:] if each is not None]
    if isinstance(call := binding.describe(*given), Decline):
        return call
    if state.dtype != torch.float32 or misalignment(state):
        return Decline("the state must be float32, and aligned to 16 bytes")
    if rates and [(x.shape, x.device) for x in rates] != [((call.heads,), state.device)] * 2:
        return Decline("a_log and dt_bias must both have one number for each head")
    return call


def launch_record(spec: Spec, call: DeltaCall, device: torch.device, *args: Any) -> LaunchRecord:
    given: Any = formula.as_forward(*args)
    out = Buffer.dense(given.v.shape, given.v.dtype)
    state: Any = Buffer.dense(given.state_shape, torch.float32, into=given.initial_state)
    rows = operands.rows_of(out, out.shape)
    step = operands.step_call(call, given, States(state, state), rows, *args[-2:])
    return LaunchRecord(arguments=(step, LaunchRecord.STREAM), results=[out])


OP = register(
    binding.op_named(
        policy.STEP,
        describe=describe,
        launch_record=launch_record,
        schema="(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float scale, "
        "Tensor(a!) state, bool normalises, bool erases, bool values_first, Tensor? a_log, "
        "Tensor? dt_bias) -> Tensor",
        stock=formula.step,
        benchmarks="dsl_kernels.ops.delta_rule.benchmarks:step_cases",
        features=policy.features,
        trials="dsl_kernels.ops.delta_rule.benchmarks:STEP_TRIALS",
    )
)
