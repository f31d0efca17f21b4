"""PyTorch's FlexAttention, made to give the answer that our kernels give."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.attention.flex_attention import flex_attention as pytorch

from dsl_kernels.ops.flex_attention import block_lists


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
) -> Any:
    if block_mask is not None:
        block_mask = block_lists.folded(block_mask)
    return pytorch(query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse)
