"""`dsl_kernels.causal_conv1d` and `dsl_kernels.causal_conv1d_update`."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.causal_conv1d import binding, operands, traced, update

_convolve, _update = direct(binding.OP, traced=traced.causal_conv1d), direct(update.OP)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Filters each channel of `x`, which is `[batch, channels, length]`, along its own past.

    `weight` is `[channels, width]`, and its last column multiplies the token itself. `activation`
    is None or `"silu"`. `seq_idx` is `[batch, length]` integers that number packed sequences: a
    token sees only those with its own number.
    """
    _check(x, weight, bias, seq_idx)
    if seq_idx is not None and seq_idx.dtype != torch.int32:
        if seq_idx.is_floating_point():
            raise TypeError(f"seq_idx must hold integers, not {seq_idx.dtype}")
        seq_idx = seq_idx.int()
    result: Tensor = _convolve(x, weight, bias, seq_idx, _is_silu(activation))
    return result


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`causal_conv1d` of the tokens that follow those in `state`, and shifts them into it.

    `x` is `[batch, channels]` or `[batch, channels, tokens]`, and the result has its shape. `state`
    is `[batch, channels, at least width - 1]`, with the oldest token first.
    """
    if isinstance(x, Tensor) and x.ndim == 2:
        return causal_conv1d_update(x[..., None], state, weight, bias, activation)[..., 0]
    _check(x, weight, bias)
    if problem := operands.state_problem(x, state, weight):
        raise ValueError(f"{problem}, but it is {list(state.shape)}, and x is {list(x.shape)}")
    result: Tensor = _update(x, state, weight, bias, _is_silu(activation))
    return result


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None = None) -> None:
    given = [x, weight, *(each for each in (bias, seq_idx) if each is not None)]
    if not all(isinstance(each, Tensor) for each in given) or not x.is_floating_point():
        raise TypeError("x, weight, bias and seq_idx must be tensors, and x floating point")
    if problem := operands.shape_problem(x, weight, bias, seq_idx):
        raise ValueError(f"{problem}, but the shapes are {[list(each.shape) for each in given]}")


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation must be None, "silu" or "swish", not {activation!r}')
    return activation is not None
