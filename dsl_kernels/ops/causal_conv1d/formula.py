"""The convolution, its gradients and its update in stock PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.ops.rowwise import if_needed


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, silu: bool
) -> Tensor:
    """As under autocast, the parameters take x's dtype. So the backward keeps x, and no copy."""
    if not x.numel():
        return x.clone()
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    with torch.autocast("cuda", enabled=False):
        z = _plain(x, weight, bias) if seq_idx is None else _packed(x, weight, bias, seq_idx)
    return (F.silu(z) if silu else z).to(x.dtype)


def gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    silu: bool,
    gradients: str,
) -> tuple[Tensor | None, ...]:
    """The gradients of x, the weight and the bias, from ops that can be differentiated again."""
    g, wide, taps = _widened(grad), _widened(x), _taps(weight)
    if silu:
        z = _sum_of_taps(wide, taps, seq_idx) + (0 if bias is None else bias[:, None])
        sigmoid = z.sigmoid()
        g = g * sigmoid * (1 + z * (1 - sigmoid))
    dx = _sum_of_taps(g.flip(2), taps, None if seq_idx is None else seq_idx.flip(1)).flip(2)
    sums = [(g * _delayed(wide, delay, seq_idx)).sum((0, 2)) for delay in taps]
    dweight, dbias = (each.to(weight.dtype) for each in (torch.stack(sums, 1), g.sum((0, 2))))
    return tuple(if_needed(gradients, x=dx.to(x.dtype), w=dweight, b=dbias))


def update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    tokens, kept = torch.cat([state.to(x.dtype), x], 2), state.shape[2]
    out = causal_conv1d(tokens, weight, bias, None, silu)[..., kept:]
    state.copy_(tokens[..., x.shape[2] :])
    return out


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    channels, width = weight.shape
    return F.conv1d(x, weight[:, None], bias, padding=width - 1, groups=channels)[..., : x.shape[2]]


def _packed(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor) -> Tensor:
    """A token always sees itself, so that tap is a plain convolution."""
    earlier = {delay: tap for delay, tap in _taps(weight).items() if delay}
    return _plain(x, weight[:, -1:], bias) + _sum_of_taps(x, earlier, seq_idx)


def _taps(weight: Tensor) -> dict[int, Tensor]:
    """Each column of the weight, by how many tokens back it looks."""
    width = weight.shape[1]
    return {width - 1 - k: _widened(weight[:, k, None]) for k in range(width)}


def _sum_of_taps(x: Tensor, taps: dict[int, Tensor], seq_idx: Tensor | None) -> Tensor:
    terms = (tap * _delayed(x, delay, seq_idx) for delay, tap in taps.items())
    return sum(terms, x.new_zeros(()))


def _delayed(x: Tensor, delay: int, seq_idx: Tensor | None) -> Tensor:
    """The token `delay` places before each one, or 0 if that is not of the same sequence."""
    length = x.shape[2]
    earlier = F.pad(x, (delay, 0))[..., :length]
    if seq_idx is None:
        return earlier
    return earlier.where((F.pad(seq_idx, (delay, 0))[:, :length] == seq_idx)[:, None], 0)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
