"""What takes the place of `scaled_dot_product_attention` in code that `torch.compile` compiles."""

from __future__ import annotations

from torch import Tensor

from dsl_kernels import Compiled
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.folding import Folding
from dsl_kernels.ops.attention.function import through_custom_ops


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The policy has accepted this call already, so nothing here looks at a size."""
    if dtype := shapes.autocast_dtype():  # Autocast knows stock's op, and not ours.
        query, key, value = (each.to(dtype) for each in (query, key, value))
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)
    options = dropout_p, is_causal, scale
    if query.dim() == 4:
        return through_custom_ops(query, key, value, attn_mask, *options, enable_gqa)
    folding = Folding.of((query, key, value), attn_mask)
    assert isinstance(folding, Folding)
    query, key, value, attn_mask = folding.fold(query, key, value, attn_mask)
    result = through_custom_ops(query, key, value, attn_mask, *options, True)
    # Stock's backward does not save the result of a call that is not 4-D, so the caller may modify
    # the result in place.
    return folding.unfold(result).clone()


COMPILED = Compiled(
    function=attention,
    unless={"_sdpa_kernel": "the compiled code chooses among stock's backends with sdpa_kernel"},
)
