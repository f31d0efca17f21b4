"""The gated delta rule on the torch side: what a call is, and what its kernels are given."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, cast

import torch

from dsl_kernels import (
    Backward,
    Buffer,
    Computed,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    Spec,
    register,
)
from dsl_kernels.ops import host
from dsl_kernels.ops.delta_rule import formula, operands
from dsl_kernels.ops.delta_rule.formula import Arguments
from dsl_kernels.policy import delta_rule as policy
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.delta_rule.arguments import (
    STRIP,
    BackwardCall,
    States,
)
from dsl_kernels.policy.sizes import round_up

_STATE_SIZES = "key size, value size", "value size, key size"


def shape_problem(given: Arguments) -> str | None:
    """Why these shapes mean nothing, if they do not."""
    q, k, v, offsets = *given[:3], given.cu_seqlens
    if not (q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]):
        return "q, k and v must be [batch, length, heads, size], and q and k must have one shape"
    if not given.g.shape == given.beta.shape == v.shape[:3]:
        return "g and beta must be [batch, length, heads]"
    if q.shape[2] < 1 or v.shape[2] % q.shape[2]:
        return "the value heads must be a multiple of the key heads"
    if offsets is not None and not (offsets.ndim == q.shape[0] == 1 and offsets.shape[0] > 0):
        return "cu_seqlens must be [sequences + 1], and needs a batch of 1"
    if given.initial_state is not None and given.initial_state.shape != given.state_shape:
        return f"the state must be [sequences, heads, {_STATE_SIZES[bool(given.values_first)]}]"
    return None


def describe(*args: Any) -> DeltaCall | Decline:
    given = Arguments(*args)
    q, k, v, offsets = *given[:3], given.cu_seqlens
    if problem := shape_problem(given):
        return Decline(problem)
    if not q.dtype == k.dtype == v.dtype:
        return Decline("q, k and v must have one dtype")
    if any(getattr(x, "device", q.device) != q.device for x in given):
        return Decline("the tensors must all be on one device, and that includes cu_seqlens")
    if offsets is not None and offsets.dtype not in (torch.int32, torch.int64):
        return Decline("cu_seqlens must be int32 or int64")
    (batch, length, key_heads, key_size), (_, _, heads, value_size) = q.shape, v.shape
    sizes = batch, length, key_heads, heads, key_size, value_size
    packed = None if offsets is None else offsets.shape[0] - 1
    gradients = bool(host.needed_gradients("qkvgbs", *_differentiable(given)))
    return DeltaCall(*sizes, host.dtype_name(q.dtype), packed, gradients)


def _differentiable(given: Arguments) -> list[Any]:
    return [getattr(given, name) for name in formula.DIFFERENTIABLE]


def launch_record(spec: Spec, call: DeltaCall, device: torch.device, *args: Any) -> LaunchRecord:
    given: Any = Arguments(*args)
    out = Buffer.dense(given.v.shape, given.v.dtype)
    last: Any = Buffer.dense(given.state_shape, torch.float32) if given.output_final_state else None
    states = States(operands.state_of(given.initial_state), last)
    rows, gradients = operands.rows_of(out, out.shape), None
    if call.is_step:
        step = operands.step_call(call, given, states, rows)
        return LaunchRecord(arguments=(step, LaunchRecord.STREAM), results=[out, last])
    arguments = operands.scan_call(call, device, given, states, rows)
    if call.gradients:
        kept = _kept(given)
        arguments = arguments._replace(copies=operands.vectors_of(kept), makes_copies=1)
        incoming = Gradient(out), last and Gradient(last)
        gradients = Gradients(of=_differentiable(given), arguments=(*incoming, *kept))
    return LaunchRecord(
        arguments=(arguments, LaunchRecord.STREAM), results=[out, last], gradients=gradients
    )


def _kept(given: Any) -> Arguments:
    """The formula keeps none of its inputs, so we keep copies. The kernel fills the large ones."""
    small = "g", "beta", "initial_state", "cu_seqlens"
    kept = {name: Buffer.copy_of(x) for name in small if (x := getattr(given, name)) is not None}
    q, k, v = (Buffer.dense(x.shape, x.dtype, stands_for=x) for x in given[:3])
    return cast(Arguments, given._replace(q=q, k=k, v=v, **kept))


def describe_backward(grad_out: Any, grad_state: Any, *args: Any) -> DeltaCall | Decline:
    given = Arguments(*args)
    if isinstance(call := describe(*given), Decline):
        return call
    if grad_out is not None and (grad_out.shape, grad_out.dtype) != (given.v.shape, given.v.dtype):
        return Decline("the output's gradient must have v's shape and dtype")
    if grad_state is not None and grad_state.shape != given.state_shape:
        return Decline("the final state's gradient must have its shape")
    return replace(call, gradients=True)


def backward_record(
    spec: Spec, call: DeltaCall, device: torch.device, grad_out: Any, grad_state: Any, *args: Any
) -> LaunchRecord:
    given: Any = Arguments(*args)
    v, first, dense = given.v, given.initial_state, cast(Any, Buffer.dense)
    z, grad_v = (dense(v.shape, v.dtype) for _ in range(2))
    grad_q, grad_k = (dense((*v.shape[:3], call.key_size), v.dtype) for _ in range(2))
    grad_g, grad_beta = (dense(v.shape[:3], torch.float32) for _ in range(2))
    grad_first: Any = None if first is None else dense(first.shape, torch.float32)
    snapshots = call.slots * call.heads, round_up(call.value_size, STRIP), call.width
    if grad_out is None:
        grad_out = Computed(lambda x: x.new_zeros(x.shape), v)

    states = States(operands.state_of(first), 0)
    replay = operands.scan_call(call, device, given, states, operands.rows_of(z, v.shape))
    reverse = replay._replace(
        vectors=replay.vectors._replace(v=operands.rows_of(grad_out, v.shape)),
        states=States(operands.state_of(grad_state), grad_first),
        out=operands.rows_of(grad_v, v.shape),
    )
    replay, reverse = (x._replace(snapshots=dense(snapshots, v.dtype)) for x in (replay, reverse))
    arguments = BackwardCall(replay, reverse, grad_q, grad_k, grad_g, grad_beta)
    results = [
        *(_by_key_head(call, each) for each in (grad_q, grad_k)),
        grad_v,
        *map(_like, (grad_g, grad_beta, grad_first), (given.g, given.beta, first)),
    ]
    return LaunchRecord(arguments=(arguments, LaunchRecord.STREAM), results=results)


def _by_key_head(call: DeltaCall, grad: Buffer) -> Buffer | Computed:
    if call.key_heads == call.heads:
        return grad
    return Computed(lambda x, heads: x.unflatten(2, (heads, -1)).sum(3), grad, call.key_heads)


def _like(grad: Any, x: Any) -> Any:
    is_ready = x is None or x.dtype == grad.dtype
    return grad if is_ready else Buffer.dense(x.shape, x.dtype, source=grad)


def op_named(name: str, **fields: Any) -> Op:
    return Op(
        name=name,
        call=DeltaCall,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        common=policy.is_common,
        builder="dsl_kernels.ops.delta_rule.kernels.build:build",
        transparent=True,
        **fields,
    )


ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float scale, Tensor? initial_state, "
    "bool output_final_state, bool normalises, Tensor? cu_seqlens, bool erases, bool values_first"
)
BACKWARD = op_named(
    policy.BACKWARD,
    describe=describe_backward,
    launch_record=backward_record,
    schema=f"(Tensor? grad_out, Tensor? grad_state, {ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    stock=formula.gradients,
)
OP = register(
    op_named(
        policy.FORWARD,
        describe=describe,
        launch_record=launch_record,
        schema=f"({ARGUMENTS}) -> (Tensor, Tensor)",
        stock=formula.gated_delta_rule,
        backward=Backward(op=BACKWARD),
        benchmarks="dsl_kernels.ops.delta_rule.benchmarks:cases",
        features=policy.features,
        trials="dsl_kernels.ops.delta_rule.benchmarks:TRIALS",
    )
)
