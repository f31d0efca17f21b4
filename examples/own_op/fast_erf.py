import math
from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Backward, Buffer, Decline, Gradient, Gradients, LaunchRecord, Op, Spec

WIDTHS = {"float32": 4, "bfloat16": 8}  # Elements in 16 bytes.


@dataclass(frozen=True)
class Call:
    n: int
    dtype: str = "float32"
    needs_gradient: bool = False


def describe(x, *others):
    if any(not each.is_contiguous() or dsl_kernels.misalignment(each) for each in (x, *others)):
        return Decline("tensors must be contiguous, and aligned to 16 bytes")
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return Call(x.numel(), str(x.dtype).removeprefix("torch."), needs_gradient)


def launch_record(spec, call, device, *inputs):
    x = inputs[0]
    out = Buffer.dense(x.shape, x.dtype)
    gradients = Gradients(of=[x], arguments=(x, Gradient(out)))
    return LaunchRecord(
        arguments=(out, inputs, call.n // WIDTHS[call.dtype], LaunchRecord.STREAM),
        results=[out],
        gradients=gradients if call.needs_gradient else None,
    )


def elementwise_op(name, **fields):
    def decide(call, card):
        if call.dtype not in WIDTHS or call.n % 8 or not 2**22 <= call.n <= 2**30:
            return Decline("needs float32 or bfloat16, and a multiple of 8 from 2**22 to 2**30")
        return Spec.of(name, call.dtype, card, width=WIDTHS[call.dtype])

    return Op(
        name=name,
        call=Call,
        describe=describe,
        decide=decide,
        grid=lambda card: [decide(Call(2**22, dtype), card) for dtype in WIDTHS],
        builder="fast_erf_kernel:build",
        launch_record=launch_record,
        transparent=True,
        **fields,
    )


BACKWARD = elementwise_op(
    "erf_backward",
    schema="(Tensor x, Tensor grad) -> Tensor",
    stock=lambda x, grad: grad * torch.exp(-x * x) * (2 / math.sqrt(math.pi)),
)
OP = elementwise_op(
    "erf",
    schema="(Tensor x) -> Tensor",
    stock=torch.erf,
    backward=Backward(op=BACKWARD, call=lambda c: Call(c.n, c.dtype) if c.needs_gradient else None),
    overrides=("aten::erf",),
    dispatch_keys=("AutogradCUDA",),
    benchmarks="fast_erf_benchmarks:cases",
)
dsl_kernels.register(OP)
erf = dsl_kernels.direct(OP, traced=dsl_kernels.custom_op(OP))
