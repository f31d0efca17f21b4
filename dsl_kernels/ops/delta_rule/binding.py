"""The gated delta rule on the torch side: what a call is, and what its kernels are given."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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
    misalignment,
    register,
)
from dsl_kernels.ops import host
from dsl_kernels.ops.delta_rule import formula
from dsl_kernels.ops.delta_rule.formula import Arguments
from dsl_kernels.policy import delta_rule as policy
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.delta_rule.arguments import (
    CHUNK,
    FACTORS,
    STRIP,
    BackwardCall,
    Call,
    Inputs,
    Prepared,
    Problem,
    Rows,
    States,
)
from dsl_kernels.policy.sizes import round_up
from dsl_kernels.policy.strided import VECTOR_BYTES, dense_strides


def shape_problem(given: Arguments) -> str | None:
    """Why these shapes mean nothing, if they do not."""
    q, k, v, offsets = *given[:3], given.cu_seqlens
    if not (q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]):
        return (
            "q and k must be [batch, length, key heads, size], and v [batch, length, heads, size]"
        )
    if not given.g.shape == given.beta.shape == v.shape[:3]:
        return "g and beta must be [batch, length, heads]"
    if q.shape[2] < 1 or v.shape[2] % q.shape[2]:
        return "the value heads must be a multiple of the key heads"
    if offsets is not None and not (offsets.ndim == q.shape[0] == 1 and offsets.shape[0] > 0):
        return "cu_seqlens must be [sequences + 1], and needs a batch of 1"
    if given.initial_state is not None and given.initial_state.shape != given.state_shape:
        return "initial_state must be [sequences, heads, key size, value size]"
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
    states = States(_state(given.initial_state), last)
    arguments = _call(call, device, given, states, _rows(out, out.shape))
    return LaunchRecord(
        arguments=(arguments, LaunchRecord.STREAM),
        results=[out, last],
        gradients=_gradients(given, out, last) if call.gradients else None,
    )


def _gradients(given: Any, out: Buffer, last: Buffer | None) -> Gradients:
    """The formula keeps none of its inputs, so the backward gets copies."""
    tensors = *formula.DIFFERENTIABLE, "cu_seqlens"
    kept = {name: Buffer.copy_of(x) for name in tensors if (x := getattr(given, name)) is not None}
    arguments = Gradient(out), last and Gradient(last), *given._replace(**kept)
    return Gradients(of=_differentiable(given), arguments=arguments)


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

    replay = _call(call, device, given, States(_state(first), 0), _rows(z, v.shape))
    reverse = replay._replace(
        inputs=replay.inputs._replace(v=_rows(grad_out, v.shape)),
        states=States(_state(grad_state), grad_first),
        out=_rows(grad_v, v.shape),
    )
    scans = (each._replace(snapshots=dense(snapshots, v.dtype)) for each in (replay, reverse))
    arguments = BackwardCall(next(scans), next(scans), grad_q, grad_k, grad_g, grad_beta)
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


def _call(call: DeltaCall, device: torch.device, given: Any, states: States, out: Rows) -> Call:
    offsets = given.cu_seqlens
    problem = Problem(
        *(call.batch, call.length, call.key_heads, call.heads, call.key_size, call.value_size),
        sequences=call.sequences,
        slots=call.slots,
        offsets=host.contiguous(offsets),
        offset_words=0 if offsets is None else offsets.element_size() // 4,
    )
    is_narrow = given.beta.dtype == given.q.dtype
    inputs = Inputs(
        *(_rows(x, x.shape) for x in given[:3]),
        g=host.contiguous(given.g, torch.float32),
        beta=host.contiguous(given.beta, None if is_narrow else torch.float32),
        is_beta_float32=int(not is_narrow),
        normalises=int(given.normalises),
        scale=given.scale,
    )
    records = call.slots * call.heads
    matrices: Any = (
        None if call.is_step else Buffer.dense((records, CHUNK, 2 * CHUNK), given.q.dtype)
    )
    factors: Any = None if call.is_step else Buffer.dense((records, FACTORS), torch.float32)
    strips = policy.strips(call, host.gpu(device))
    return Call(problem, inputs, states, out, Prepared(matrices, factors), strips)


def _rows(x: Any, shape: Sequence[int]) -> Rows:
    """`x` in place if its rows are contiguous and aligned, and otherwise a copy."""
    if isinstance(x, (Buffer, Computed)):
        return Rows(cast(Any, x), *dense_strides(shape)[:3])
    strides = [x.stride(i) if x.shape[i] > 1 else x.shape[3] for i in range(3)]
    multiple = VECTOR_BYTES // x.element_size()
    if x.stride(3) != 1 or misalignment(x) or any(each == 0 or each % multiple for each in strides):
        return _rows(Buffer.copy_of(x), shape)
    return Rows(x, *strides)


def _state(x: Any) -> Any:
    if x is not None and misalignment(x):
        return Buffer.copy_of(x, dtype=torch.float32)
    return host.contiguous(x, torch.float32)


def _op(name: str, **fields: Any) -> Op:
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


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float scale, Tensor? initial_state, "
    "bool output_final_state, bool normalises, Tensor? cu_seqlens"
)
BACKWARD = _op(
    policy.BACKWARD,
    describe=describe_backward,
    launch_record=backward_record,
    schema=f"(Tensor? grad_out, Tensor? grad_state, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    stock=formula.gradients,
)
OP = register(
    _op(
        policy.FORWARD,
        describe=describe,
        launch_record=launch_record,
        schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)",
        stock=formula.gated_delta_rule,
        backward=Backward(op=BACKWARD, call=lambda call: call if call.gradients else None),
        benchmarks="dsl_kernels.ops.delta_rule.benchmarks:cases",
    )
)
