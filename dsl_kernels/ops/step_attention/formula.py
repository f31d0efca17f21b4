"""A decoding step's attention in stock PyTorch. It never waits for the GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsl_kernels.ops.norm import formula as norm
from dsl_kernels.ops.rotary import formula as rotary


class Arguments(NamedTuple):
    """The op's arguments, in the order of its schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    keys: Tensor
    values: Tensor
    slot: Tensor
    mask: Tensor | None
    scale: float
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    per_pair: bool = False
    is_cache_settled: bool = False


def step_attention(*args: Any) -> Tensor:
    given = Arguments(*args)
    q, k = _prepared(given.q, given.q_weight, given), _prepared(given.k, given.k_weight, given)
    keys, values, slot = given.keys, given.values, given.slot.reshape(1)
    keys.index_copy_(2, slot, k.to(keys.dtype))
    values.index_copy_(2, slot, given.v.to(values.dtype))

    visible = torch.arange(keys.shape[2], device=keys.device).view(1, 1, 1, -1) <= slot
    if given.mask is not None:
        visible = visible & given.mask
    # The heads of a group stand as the queries of one head, so keys and values are not repeated.
    grouped = q.squeeze(2).unflatten(1, (keys.shape[1], -1))
    out = F.scaled_dot_product_attention(grouped, keys, values, visible, scale=given.scale)
    out = torch.where(visible.any(-1, keepdim=True), out, 0)
    return out.flatten(1, 2).unsqueeze(2).contiguous()


def _prepared(x: Tensor, weight: Tensor | None, given: Arguments) -> Tensor:
    if given.eps is not None:
        x = norm.result(x, x.shape[-1:], weight, given.eps, norm.Form(given.weight_offset))
    if given.cos is None:
        return x
    if given.sin is None:
        raise ValueError("step_attention: cos is given without sin")
    form = rotary.Form(given.interleaved, given.per_pair)
    return rotary.rotary_embedding(x, None, given.cos, given.sin, form)[0]
