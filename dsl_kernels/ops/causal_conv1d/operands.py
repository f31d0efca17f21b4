"""What the convolution and its update ask of their tensors, and how kernels get them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dsl_kernels import Buffer
from dsl_kernels.ops import host
from dsl_kernels.policy.causal_conv1d.arguments import Operand, Parameters

BUILDER = "dsl_kernels.ops.causal_conv1d.kernels.build:build"


def shape_problem(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None = None
) -> str | None:
    """Why these arguments mean nothing, or None."""
    if x.ndim != 3:
        return "x must be [batch, channels, length]"
    if weight.ndim != 2 or weight.shape[0] != x.shape[1] or weight.shape[1] == 0:
        return "the weight must be [channels, width]"
    if bias is not None and tuple(bias.shape) != (x.shape[1],):
        return "the bias must be [channels]"
    if seq_idx is not None and tuple(seq_idx.shape) != (x.shape[0], x.shape[2]):
        return "seq_idx must be [batch, length]"
    return None


def state_problem(x: Tensor, state: Tensor, weight: Tensor) -> str | None:
    if state.ndim != 3 or state.shape[:2] != x.shape[:2] or state.shape[2] < weight.shape[1] - 1:
        return "the state must be [batch, channels, at least width - 1]"
    return None


def mixing_problem(x: Tensor, weight: Tensor, bias: Tensor | None, other: Any) -> str | None:
    """Why no kernel takes these tensors together, or None."""
    if bias is not None and bias.dtype != weight.dtype:
        return "the weight and the bias must have one dtype"
    if any(each is not None and each.device != x.device for each in (weight, bias, other)):
        return "the tensors must all be on one device"
    return None


def weight_dtype(x: Tensor, weight: Tensor) -> str | None:
    return None if weight.dtype == x.dtype else host.dtype_name(weight.dtype)


def strides(x: Any) -> tuple[int, ...]:
    given: Sequence[int] = x.strides if isinstance(x, Buffer) else x.stride()
    return tuple(given)


def operand(x: Any) -> Operand:
    """`x` is an input or a buffer."""
    return Operand(x, *strides(x))


def parameters(weight: Any, bias: Any) -> Parameters:
    return Parameters(host.contiguous(weight), host.contiguous(bias))
