"""Rotary embedding on the torch side: its two ops, and the autograd node between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, Op, Spec, address, direct, register, stream
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.rotary import formula
from dsl_kernels.ops.rotary.formula import Form
from dsl_kernels.ops.rowwise import strides_of, summary
from dsl_kernels.policy.rotary import calls as policy
from dsl_kernels.policy.rotary.calls import RotaryCall
from dsl_kernels.policy.strided import VECTOR_BYTES, Strides, dense_strides

Pair = tuple[Tensor, Tensor | None]


def signature(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> Hashable:
    tensors = summary(q), summary(k), summary(cos), summary(sin)
    return tensors, _misalignment(q, k, cos, sin), options, torch.is_grad_enabled()


def describe(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, form: Form | None = None, **options: Any
) -> RotaryCall | Decline:
    """`explain` passes the fields of `Form` as keywords, which arrive in `options`."""
    form = form or Form(**options)
    if (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return Decline("cos and sin must have one shape and dtype")
    if k is not None and k.dtype != q.dtype:
        return Decline("q and k must have one dtype")
    if rowwise.needed_gradients("cs", cos, sin):
        return Decline("cos or sin needs a gradient")

    def out_strides(x: Tensor | None) -> Strides | None:
        if x is None or form.contiguous or x.is_contiguous():
            return None
        return policy.dense_like(tuple(x.shape), x.stride())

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
        alignment=math.gcd(_misalignment(q, k, cos, sin), VECTOR_BYTES),
        gradients=bool(rowwise.needed_gradients("qk", q, k)),
    )


def describe_backward(
    grad_q: Tensor,
    grad_k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    form: Form,
    strides: tuple[Strides, Strides | None],
) -> RotaryCall | Decline:
    """`strides` holds the strides that the gradients of q and k must have."""
    if isinstance(call := describe(grad_q, grad_k, cos, sin, form), Decline):
        return call
    return replace(call, q_out_strides=strides[0], k_out_strides=strides[1])


def bind(kernel: Callable[..., Any], spec: Spec, call: RotaryCall, device: torch.device) -> Any:
    plan = policy.plan(call)
    assert isinstance(plan, policy.RotaryPlan)
    problem, index, allocate = host.pack(plan.problem), device.index, host.allocate
    dtype = getattr(torch, call.dtypes[-1])
    q_layout, k_layout = (
        (shape, strides or dense_strides(shape), dtype)
        for shape, strides in (
            (call.q_shape, call.q_out_strides),
            (call.k_shape or (), call.k_out_strides),
        )
    )

    def launch(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> Pair:
        q_out, k_out, k_in, k_at = allocate(*q_layout), None, 0, 0
        if k is not None:
            k_out = allocate(*k_layout)
            k_in, k_at = address(k), k_out.data_ptr()
        tables = address(cos), address(sin)
        kernel(address(q), k_in, *tables, q_out.data_ptr(), k_at, problem, stream(index))
        return q_out, k_out

    if (later := policy.backward_call(call)) is None:
        return launch
    form = Form(call.interleaved, call.per_pair, getattr(torch, call.dtype))
    options = form, (later.q_out_strides, later.k_out_strides)

    def launch_and_record(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *_: Any) -> Any:
        results: Any = launch(q, k, cos, sin)
        return Rotary.record(rowwise.Done(results, (cos, sin), options), q, k)

    return launch_and_record


def _misalignment(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> int:
    bits = address(q) | address(cos) | address(sin) | (0 if k is None else address(k))
    return bits % VECTOR_BYTES


def _op(name: str, **fields: Any) -> Op:
    return Op(
        name=name,
        call=RotaryCall,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        common=policy.is_common,
        builder="dsl_kernels.ops.rotary.kernel:build",
        signature=signature,
        bind=bind,
        **fields,
    )


BACKWARD = _op(policy.BACKWARD, describe=describe_backward, stock=formula.gradients)
_run_backward = direct(BACKWARD)


class Rotary(rowwise.Node):
    @staticmethod
    def forward(ctx: Any, done: rowwise.Done, *inputs: Tensor | None) -> Any:
        """The rotation is linear, so the backward needs only cos and sin."""
        ctx.save_for_backward(*done.saved)
        ctx.options = done.options
        ctx.set_materialize_grads(False)
        for result, is_needed in zip(done.result, ctx.needs_input_grad[1:], strict=True):
            if result is not None and not is_needed:
                ctx.mark_non_differentiable(result)
        return done.result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (form, strides), tables = ctx.options, ctx.saved_tensors
        q, k = (
            each if each is None or each.stride(-1) == 1 else each.contiguous() for each in grads
        )
        if q is not None:
            return None, *_run_backward(q, k, *tables, form, strides)
        if k is not None:
            return None, None, _run_backward(k, None, *tables, form, (strides[1], None))[0]
        return None, None, None


OP = register(
    _op(
        policy.FORWARD,
        features=policy.features,
        describe=describe,
        stock=formula.rotary_embedding,
        backward=Backward(op=BACKWARD, call=policy.backward_call),
        benchmarks="dsl_kernels.ops.rotary.benchmarks:cases",
        trials="dsl_kernels.ops.rotary.benchmarks:TRIALS",
    )
)
