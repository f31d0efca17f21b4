"""Rotary embedding on the torch side: its two ops."""

from __future__ import annotations

import math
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
    register,
)
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.host import strides_of
from dsl_kernels.ops.rotary import formula
from dsl_kernels.ops.rotary.formula import Form
from dsl_kernels.policy.rotary import calls as policy
from dsl_kernels.policy.rotary.calls import RotaryCall
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides, dense_strides

BUILDER = "dsl_kernels.ops.rotary.kernel:build"
LEARNED = Decline("cos or sin needs a gradient")
_TABLES = "Tensor cos, Tensor sin, bool interleaved, bool per_pair, ScalarType? out_dtype"


def describe(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *fields: Any, **options: Any
) -> RotaryCall | Decline:
    """The last arguments are the fields of a `Form`. `explain` passes them as keywords."""
    form = Form(*fields, **options)
    if (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return Decline("cos and sin must have one shape and dtype")
    if k is not None and k.dtype != q.dtype:
        return Decline("q and k must have one dtype")
    if host.needed_gradients("cs", cos, sin):
        return LEARNED

    def out_strides(x: Tensor | None) -> Strides | None:
        if x is None or form.contiguous or x.is_contiguous():
            return None
        return policy.dense_like(tuple(x.shape), x.stride())

    offsets = [misalignment(each) for each in (q, k, cos, sin) if each is not None]
    return RotaryCall(
        q_shape=tuple(q.shape),
        table_shape=tuple(cos.shape),
        k_shape=None if k is None else tuple(k.shape),
        dtype=host.dtype_name(q.dtype),
        table_dtype=host.dtype_name(cos.dtype),
        out_dtype=host.dtype_name(form.out_dtype or q.dtype),
        interleaved=bool(form.interleaved),
        per_pair=bool(form.per_pair),
        q_strides=strides_of(q),
        k_strides=None if k is None else strides_of(k),
        cos_strides=strides_of(cos),
        sin_strides=strides_of(sin),
        q_out_strides=out_strides(q),
        k_out_strides=out_strides(k),
        alignment=math.gcd(*offsets, VECTOR_BYTES),
        gradients=bool(host.needed_gradients("qk", q, k)),
    )


def launch_record(
    spec: Spec, call: RotaryCall, device: torch.device, q: Any, k: Any, cos: Any, sin: Any, *_: Any
) -> LaunchRecord:
    assert isinstance(call.plan, policy.RotaryPlan)
    layouts = (call.q_shape, call.q_out_strides), (call.k_shape, call.k_out_strides)
    dtype, gradients = getattr(torch, call.dtypes[-1]), None
    results = [
        Buffer(shape, strides or dense_strides(shape), dtype) if shape else None
        for shape, strides in layouts
    ]
    if later := policy.backward_call(call):  # The rotation is linear, so only the tables are kept.
        pairs = zip((q, k), results, strict=True)
        grads = [Gradient(out) if out and x.requires_grad else None for x, out in pairs]
        options = call.interleaved, call.per_pair, q.dtype
        strides = later.q_out_strides, later.k_out_strides or ()
        gradients = Gradients(of=(q, k), arguments=(*grads, cos, sin, *options, *strides))
    arguments = q, k, cos, sin, *results, call.plan.problem, LaunchRecord.STREAM
    return LaunchRecord(arguments=arguments, results=results, gradients=gradients)


def describe_backward(grad_q: Any, grad_k: Any, *args: Any) -> RotaryCall | Decline:
    """The last two arguments are the strides that the gradients of q and k must have."""
    *tables_and_form, q_strides, k_strides = args
    if grad_q is None:
        return describe_backward(grad_k, None, *tables_and_form, k_strides, ())
    if isinstance(call := describe(grad_q, grad_k, *tables_and_form), Decline):
        return call
    return replace(
        call,
        q_strides=call.q_strides if _has_rows(grad_q) else None,
        k_strides=call.k_strides if _has_rows(grad_k) else None,
        q_out_strides=tuple(q_strides),
        k_out_strides=None if grad_k is None else tuple(k_strides),
    )


def backward_record(
    spec: Spec, call: RotaryCall, device: torch.device, grad_q: Any, grad_k: Any, *args: Any
) -> LaunchRecord:
    q, k = (each if _has_rows(each) else Buffer.copy_of(each) for each in (grad_q, grad_k))
    if q is not None:
        return launch_record(spec, call, device, q, k, *args)
    record = launch_record(spec, call, device, k, None, *args)
    return replace(record, results=record.results[::-1])


def _has_rows(grad: Any) -> bool:
    return grad is None or grad.stride(-1) == 1


BACKWARD = rowwise.op(
    policy.BACKWARD,
    policy,
    call=RotaryCall,
    common=policy.is_common,
    builder=BUILDER,
    describe=describe_backward,
    launch_record=backward_record,
    schema=f"(Tensor? grad_q, Tensor? grad_k, {_TABLES}, int[] q_strides, int[] k_strides) "
    "-> (Tensor?, Tensor?)",
    stock=formula.gradients,
)
OP = register(
    rowwise.op(
        policy.FORWARD,
        policy,
        call=RotaryCall,
        common=policy.is_common,
        builder=BUILDER,
        features=policy.features,
        describe=describe,
        launch_record=launch_record,
        schema=f"(Tensor q, Tensor? k, {_TABLES}, bool contiguous) -> (Tensor, Tensor?)",
        stock=lambda q, k, cos, sin, *form: formula.rotary_embedding(q, k, cos, sin, Form(*form)),
        backward=Backward(op=BACKWARD, call=policy.backward_call),
        benchmarks="dsl_kernels.ops.rotary.benchmarks:cases",
        trials="dsl_kernels.ops.rotary.benchmarks:TRIALS",
    )
)
