"""`torch.clip(x, 0, 6)` on the CPU, as an op that is only a launch record. See `hostop`.

A strided input is copied first. In training the backward gets a copy of the input, which it
overwrites, unless `keeps_input` is set. Its node therefore saves other tensors than stock's.
"""

from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import (
    Backward,
    Buffer,
    Decline,
    Gradient,
    Gradients,
    LaunchRecord,
    Op,
    Spare,
    Spec,
)

LARGEST = 2**12


@dataclass(frozen=True)
class BoundCall:
    n: int
    dtype: str = "float32"
    needs_gradient: bool = False


def describe(x, low=-1, high=1, keeps_input=False):
    if low != 0 or high != 6:
        return Decline("the bounds must be 0 and 6")
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return BoundCall(x.numel(), str(x.dtype).removeprefix("torch."), needs_gradient)


def dense(x):
    return x if x.is_contiguous() else Buffer.copy_of(x)


def launch_record(spec, call, device, x, low, high, keeps_input=False):
    source, out = dense(x), Buffer.dense(x.shape, x.dtype)
    kept = x if keeps_input else Buffer.copy_of(x)
    arguments = Gradient(out), kept, None if keeps_input else Spare(kept)
    return LaunchRecord(
        arguments=(source, source, out, call.n),
        results=[out],
        gradients=Gradients(of=[x], arguments=arguments) if call.needs_gradient else None,
        replaces=(torch.ops.aten.clamp.default, x),
    )


def backward_record(spec, call, device, grad, x, out):
    result = Buffer.dense(x.shape, x.dtype, into=out, may_be=[x])
    return LaunchRecord(arguments=(dense(grad), dense(x), result, call.n), results=[result])


def gradient(grad, x, out):
    """It depends on x, by a term of zero, so that a test can see where a second derivative goes."""
    return grad * ((x > 0) & (x < 6)) + (x - x.detach())


def op(name, **fields):
    def decide(call, card):
        if call.dtype != "float32" or not 0 < call.n <= LARGEST:
            return Decline(f"needs 1 to {LARGEST} elements of float32")
        return Spec.of(name, call.dtype, card)

    shared = {"call": BoundCall, "builder": "hostpair_kernel:build", "device": "cpu"}
    return Op(name=name, decide=decide, transparent=True, **shared, **fields)


BACKWARD = op(
    "bound_backward",
    describe=lambda grad, x, out: describe(x, 0, 6),
    launch_record=backward_record,
    schema="(Tensor grad, Tensor x, Tensor? out) -> Tensor",
    stock=gradient,
)
OP = op(
    "bound",
    describe=describe,
    launch_record=launch_record,
    schema="(Tensor x, float low, float high, bool keeps_input) -> Tensor",
    stock=lambda x, low, high, *_: x.clamp(low, high),
    backward=Backward(op=BACKWARD, call=lambda call: call if call.needs_gradient else None),
    overrides=("aten::clip",),
    dispatch_keys=("AutogradCPU",),
)
in_graph = dsl_kernels.custom_op(OP)
_direct = dsl_kernels.direct(OP, traced=in_graph)


def bound(x, low=0.0, high=6.0, keeps_input=False):
    return _direct(x, low, high, keeps_input)
