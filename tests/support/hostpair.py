"""`F.relu6` on the CPU, as a forward op that declares a backward op. See `hostop` for the idea.

Like attention, `aten::relu6` is a composite op, so it is hooked at the autograd key too.
"""

from dataclasses import dataclass

import torch

import dsl_kernels
from dsl_kernels import Backward, Decline, Op, Spec, address

LARGEST = 2**16
LARGEST_BACKWARD = 2**12


@dataclass(frozen=True)
class ClipCall:
    n: int
    dtype: str = "float32"
    needs_gradient: bool = False


def decide_for(name, largest):
    def decide(call, arch):
        if call.dtype != "float32" or not 0 < call.n <= largest:
            return Decline(f"needs 1 to {largest} elements of float32")
        return Spec.of(name, call.dtype, arch)

    return decide


def describe(x):
    if not x.is_contiguous():
        return Decline("the input must be contiguous")
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    return ClipCall(x.numel(), str(x.dtype).removeprefix("torch."), needs_gradient)


def bind_backward(kernel, spec, call, device):
    def launch(grad, x):
        grad, result = grad.contiguous(), torch.empty_like(x)
        kernel(address(grad), address(x), result.data_ptr(), call.n)
        return result

    return launch


def bind(kernel, spec, call, device):
    def launch(x):
        result = torch.empty_like(x)
        kernel(address(x), address(x), result.data_ptr(), call.n)
        return result

    return (lambda x: Clip.apply(x, launch)) if call.needs_gradient else launch


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, launch):
        ctx.save_for_backward(x)
        return launch(x)

    @staticmethod
    def backward(ctx, grad):
        return clip_backward(grad, *ctx.saved_tensors), None


BACKWARD = Op(
    name="clip_backward",
    call=ClipCall,
    decide=decide_for("clip_backward", LARGEST_BACKWARD),
    grid=lambda arch: [Spec.of("clip_backward", "float32", arch)],
    builder="hostpair_kernel:build",
    describe=lambda grad, x: describe(x),
    bind=bind_backward,
    stock=lambda grad, x: torch.where((x > 0) & (x < 6), grad, 0),
    device="cpu",
)
FORWARD = Op(
    name="clip",
    call=ClipCall,
    decide=decide_for("clip", LARGEST),
    grid=lambda arch: [Spec.of("clip", "float32", arch)],
    builder="hostpair_kernel:build",
    describe=describe,
    bind=bind,
    stock=torch.nn.functional.relu6,
    backward=Backward(
        op=BACKWARD, call=lambda call: ClipCall(call.n, call.dtype) if call.needs_gradient else None
    ),
    overrides=("aten::relu6",),
    compiled="hostpair_compiled:COMPILED",
    dispatch_keys=("AutogradCPU", "CPU"),
    device="cpu",
)
clip, clip_backward = dsl_kernels.direct(FORWARD), dsl_kernels.direct(BACKWARD)
