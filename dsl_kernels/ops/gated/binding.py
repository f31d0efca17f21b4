"""The gated activation on the torch side: its two ops, and the autograd node between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Backward, Decline, Op, Spec, address, direct, register, stream
from dsl_kernels.ops import host, rowwise
from dsl_kernels.ops.gated import formula
from dsl_kernels.policy import gated as policy
from dsl_kernels.policy.gated import GatedCall
from dsl_kernels.policy.strided import VECTOR_BYTES


def signature(gate: Tensor, up: Tensor, activation: str = "silu") -> Hashable:
    misalignment = (address(gate) | address(up)) % VECTOR_BYTES
    tensors = rowwise.summary(gate), rowwise.summary(up)
    return tensors, misalignment, activation, torch.is_grad_enabled()


def describe(gate: Tensor, up: Tensor, activation: str = "silu") -> GatedCall | Decline:
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        return Decline("gate and up must have one shape, dtype and device")
    return GatedCall(
        tuple(gate.shape),
        host.dtype_name(gate.dtype),
        activation,
        rowwise.strides_of(gate),
        rowwise.strides_of(up),
        aligned=(address(gate) | address(up)) % VECTOR_BYTES == 0,
        gradients=bool(rowwise.needed_gradients("gu", gate, up)),
    )


def bind(kernel: Callable[..., Any], spec: Spec, call: GatedCall, device: torch.device) -> Any:
    sweep, layout = _prepare(spec, call)
    allocate, index, gradients = host.allocate, device.index, call.gradients

    def launch(gate: Tensor, up: Tensor, activation: str = "silu") -> Any:
        out = allocate(*layout)
        kernel((out.data_ptr(),), (address(gate), address(up)), sweep, stream(index))
        return Gated.record(rowwise.Done(out, (), activation), gate, up) if gradients else out

    return launch


def backward_signature(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> Hashable:
    return rowwise.summary(grad), address(grad) % VECTOR_BYTES, signature(gate, up, activation)


def describe_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> GatedCall | Decline:
    if isinstance(call := describe(gate, up, activation), Decline):
        return call
    if grad.dtype != gate.dtype:
        return Decline("a saved-tensor hook has changed a dtype")
    aligned = call.aligned and address(grad) % VECTOR_BYTES == 0
    return replace(call, grad_strides=rowwise.strides_of(grad), aligned=aligned)


def bind_backward(
    kernel: Callable[..., Any], spec: Spec, call: GatedCall, device: torch.device
) -> Any:
    sweep, layout = _prepare(spec, call)

    def launch(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
        d_gate, d_up = host.allocate(*layout), host.allocate(*layout)
        inputs = address(grad), address(gate), address(up)
        kernel((d_gate.data_ptr(), d_up.data_ptr()), inputs, sweep, stream(device.index))
        return d_gate, d_up

    return launch


def _prepare(spec: Spec, call: GatedCall) -> tuple[Any, tuple[Any, ...]]:
    """Returns the kernel's packed `Sweep`, and the arguments of `host.allocate` for one result."""
    sweep = policy.plan(spec.op, call)
    assert sweep is not None
    return host.pack(sweep), (call.shape, call.result_strides, getattr(torch, call.dtype))


def _op(name: str, **fields: Any) -> Op:
    return Op(
        name=name,
        call=GatedCall,
        decide=functools.partial(policy.decide, name),
        grid=functools.partial(policy.grid, name),
        builder="dsl_kernels.ops.gated.kernel:build",
        **fields,
    )


BACKWARD = _op(
    policy.BACKWARD,
    signature=backward_signature,
    describe=describe_backward,
    bind=bind_backward,
    stock=formula.gradients,
)
_run_backward = direct(BACKWARD)


class Gated(rowwise.Node):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_run_backward(grad, *ctx.saved_tensors, ctx.options)


OP = register(
    _op(
        policy.FORWARD,
        features=policy.features,
        signature=signature,
        describe=describe,
        bind=bind,
        stock=formula.gated_activation,
        backward=Backward(op=BACKWARD, call=lambda call: call if call.gradients else None),
        benchmarks="dsl_kernels.ops.gated.benchmarks:cases",
        trials="dsl_kernels.ops.gated.benchmarks:TRIALS",
    )
)
