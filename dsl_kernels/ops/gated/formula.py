"""The gated activation and its gradients in stock PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def gradients(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, built from ops that can be differentiated again."""
    if activation == "silu":
        sigmoid = gate.sigmoid()
        d_gate = grad * up * (sigmoid * (1 + gate * (1 - sigmoid)))
    else:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        d_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate)
    return d_gate, grad * ACTIVATIONS[activation](gate)
