from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Decline, Op, Spec


@dataclass(frozen=True)
class Call:
    n: int
    dtype: str = "float32"


def decide(call, arch):
    if call.dtype != "float32" or not 0 < call.n <= 2**30:
        return Decline("needs 1 to 2**30 elements of float32")
    return Spec.of("hardshrink", call.dtype, arch, threads=128 if call.n < 2**16 else 512)


def describe(x, lambd=0.5):
    if not x.is_contiguous():
        return Decline("the input must be contiguous")
    return Call(x.numel(), str(x.dtype).removeprefix("torch."))


def bind(kernel, spec, call, device):
    def launch(x, lambd=0.5):
        y = torch.empty_like(x)
        kernel(x.detach().view(-1), y.view(-1), float(lambd))
        return y

    return launch


OP = Op(
    name="hardshrink",
    call=Call,
    decide=decide,
    grid=lambda arch: [decide(Call(n), arch) for n in (1, 2**16)],
    builder="hardshrink_kernel:build",
    describe=describe,
    bind=bind,
    stock=torch.hardshrink,
    overrides=("aten::hardshrink",),
)
dsl_kernels.register(OP)
hardshrink = dsl_kernels.direct(OP)
