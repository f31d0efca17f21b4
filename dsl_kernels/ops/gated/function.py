"""`dsl_kernels.gated_activation`."""

from __future__ import annotations

from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.gated.binding import OP
from dsl_kernels.policy.gated import ACTIVATIONS

_run = direct(OP)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`act(gate) * up`, where `activation` is `"silu"`, `"gelu"` or `"gelu_tanh"`."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    if not (isinstance(gate, Tensor) and isinstance(up, Tensor)):
        raise TypeError("gate and up must be tensors")
    result: Tensor = _run(gate, up, activation)
    return result
