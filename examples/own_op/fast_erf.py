import math
from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Backward, Decline, Op, Spec

WIDTHS = {"float32": 4, "bfloat16": 8}  # Elements in 16 bytes.


@dataclass(frozen=True)
class Call:
    n: int
    dtype: str = "float32"
    needs_gradient: bool = False


def describe(x, *others):
    if any(not each.is_contiguous() or dsl_kernels.address(each) % 16 for each in (x, *others)):
        return Decline("tensors must be contiguous, and aligned to 16 bytes")
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return Call(x.numel(), str(x.dtype).removeprefix("torch."), needs_gradient)


def bind(kernel, spec, call, device):
    width = WIDTHS[call.dtype]

    def launch(*inputs):
        out = torch.empty_like(inputs[0])
        kernel(out.view(-1, width), tuple(each.detach().view(-1, width) for each in inputs))
        return out

    return (lambda x: Erf.apply(x, launch)) if call.needs_gradient else launch


class Erf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, launch):
        ctx.save_for_backward(x)
        return launch(x)

    @staticmethod
    def backward(ctx, grad):
        return erf_backward(*ctx.saved_tensors, grad.contiguous()), None


def elementwise_op(name, **fields):
    def decide(call, arch):
        if call.dtype not in WIDTHS or call.n % 8 or not 2**22 <= call.n <= 2**30:
            return Decline("needs float32 or bfloat16, and a multiple of 8 from 2**22 to 2**30")
        return Spec.of(name, call.dtype, arch, width=WIDTHS[call.dtype])

    return Op(
        name=name,
        call=Call,
        describe=describe,
        decide=decide,
        grid=lambda arch: [decide(Call(2**22, dtype), arch) for dtype in WIDTHS],
        builder="fast_erf_kernel:build",
        bind=bind,
        **fields,
    )


BACKWARD = elementwise_op(
    "erf_backward", stock=lambda x, grad: grad * torch.exp(-x * x) * (2 / math.sqrt(math.pi))
)
OP = elementwise_op(
    "erf",
    stock=torch.erf,
    backward=Backward(op=BACKWARD, call=lambda c: Call(c.n, c.dtype) if c.needs_gradient else None),
    overrides=("aten::erf",),
    dispatch_keys=("AutogradCUDA",),
    benchmarks="fast_erf_benchmarks:cases",
)
dsl_kernels.register(OP)
erf, erf_backward = dsl_kernels.direct(OP), dsl_kernels.direct(BACKWARD)
