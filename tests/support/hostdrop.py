"""`torch.alpha_dropout` on the CPU, as an op that must not change route in a checkpoint.

Like attention with dropout, its node saves other tensors than stock's, and it draws other numbers.
Its forward is made of PyTorch ops, and its backward is that of `hostpair`.
"""

import hostpair
import torch

import dsl_kernels
from dsl_kernels import Backward, Op


class Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        kept = 1.0 * (torch.rand(2, len(x))[1] >= p) if p else torch.ones_like(x)
        ctx.save_for_backward(kept, torch.empty(3))
        return x * kept

    @staticmethod
    def backward(ctx, grad):
        return hostpair.clip_backward(grad, ctx.saved_tensors[0]), None


OP = Op(
    name="drop",
    call=hostpair.ClipCall,
    describe=lambda x, p, train: hostpair.describe(x),
    bind=lambda *_: lambda x, p, train: Drop.apply(x, p),
    stock=torch.alpha_dropout,
    backward=Backward(
        op=hostpair.BACKWARD, call=lambda call: call, is_random=lambda x, p, train: p
    ),
    overrides=("aten::alpha_dropout",),
    dispatch_keys=("AutogradCPU",),
    device="cpu",
)
drop = dsl_kernels.direct(OP)
