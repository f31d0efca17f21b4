"""The custom ops that stand for `hostpair` in compiled code."""

import hostpair
import torch
from torch import Tensor

from dsl_kernels import Compiled, Decline

FUSES_AS_FAST = 3
"""A size that the policy accepts, and that compiled code leaves to Inductor."""


@torch.library.custom_op("hostpair::clip", mutates_args=())
def clip(x: Tensor) -> Tensor:
    with torch.no_grad():
        return hostpair.clip(x).contiguous()


@torch.library.custom_op("hostpair::clip_backward", mutates_args=())
def clip_backward(grad: Tensor, x: Tensor) -> Tensor:
    return hostpair.clip_backward(grad, x).contiguous()


clip.register_fake(lambda x: x.new_empty(x.shape))
clip_backward.register_fake(lambda grad, x: x.new_empty(x.shape))
clip.register_autograd(
    lambda ctx, grad: clip_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

COMPILED = Compiled(
    function=clip,
    decline=lambda call, is_dynamic: Decline("fused") if call.n == FUSES_AS_FAST else None,
    unless={"cumsum": "the graph has a cumsum"},
)
