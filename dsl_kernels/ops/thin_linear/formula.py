"""The thin product in stock PyTorch."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.ops.gated.formula import ACTIVATIONS, gated_activation
from dsl_kernels.ops.norm import formula as norm

Results = tuple[Tensor, Tensor | None, Tensor | None]


def thin_linear(
    x: Tensor,
    w0: Tensor,
    w1: Tensor | None,
    w2: Tensor | None,
    b0: Tensor | None,
    b1: Tensor | None,
    b2: Tensor | None,
    norm_weight: Tensor | None,
    eps: float | None,
    weight_offset: float,
    activation: str,
    residual: Tensor | None,
    are_weights_constant: bool,
) -> Results:
    if eps is not None:
        x = norm.result(x, x.shape[-1:], norm_weight, eps, norm.Form(weight_offset))
    first = F.linear(x, w0, b0)
    second, third = (None if w is None else F.linear(x, w, b) for w, b in ((w1, b1), (w2, b2)))
    if activation != "none" and second is not None:
        first, second = gated_activation(first, second, activation), None
    elif activation != "none":
        first = ACTIVATIONS[activation](first)
    return first if residual is None else first + residual, second, third
