"""What takes the place of `scaled_dot_product_attention` in a package."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Packaged, Spec
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.folding import Folding
from dsl_kernels.ops.attention.record import View, record_of
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat

NEEDS_COPY = Decline("an input's strides or alignment would need a copy")


def record(
    dim_orders: Sequence[Sequence[int]],
    spec: Spec,
    call: AttentionCall,
    device: torch.device,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *_: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> LaunchRecord | Decline:
    """Returns the launch record for a call in a package.

    The result's dimensions have the memory order that the program expects, except that the last
    dimension is always contiguous.
    """
    shape, last = shapes.result_shape(query, value), query.ndim - 1
    order = [last, *(dim for dim in reversed(dim_orders[0]) if dim != last)]
    out = Buffer(shape, dense_strides(shape, order), query.dtype)
    mask = None if attn_mask is None else _expanded(attn_mask, (*shape[:-1], key.shape[-2]))
    views = [*map(View.of, (query, key, value)), mask, View.of(out)]
    if call.dims != 4:
        folding = Folding.of((query, key, value), attn_mask)
        assert isinstance(folding, Folding)
        views = [each and _folded(each, folding.split) for each in views]
        if views.count(None) > (mask is None):
            return NEEDS_COPY
    return record_of(spec, call, device, scale, *views) or NEEDS_COPY


def _expanded(mask: Any, scores: tuple[int, ...]) -> View:
    own = (step if size > 1 else 0 for size, step in zip(mask.shape, mask.stride(), strict=True))
    return View(mask, scores, (*[0] * (len(scores) - mask.ndim), *own))


def _folded(view: View, split: int) -> View | None:
    """Folds the first `split` dimensions into the batch, and the other leading ones into heads.

    Returns None if the strides do not allow that without a copy.
    """
    axes, shape, strides = list(zip(view.shape, view.strides, strict=True)), [], []
    for group in axes[:split], axes[split:-2]:
        group = [(size, stride) for size, stride in group if size != 1] or [(1, 0)]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(group)):
            return None
        shape.append(math.prod(size for size, _ in group))
        strides.append(group[-1][1])
    return View(view.memory, (*shape, *view.shape[-2:]), (*strides, *view.strides[-2:]))


def _inference_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dropout_p: float = 0.0,
) -> Tensor:
    """Stock's equivalent of the custom op `dsl_kernels::attention`.

    The program was traced with the custom op's output layout, so the result is copied into that
    layout. Inductor removes the copy where it is not needed.
    """
    result = compat.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return torch.ops.aten.copy(shapes.new_result(query, value), result)


def _forward_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Stock's equivalent of `dsl_kernels::attention_forward`.

    Export leaves that op in the program where weights require gradients. The statistics stay
    uninitialised, since only a backward pass reads them.
    """
    out = _inference_op(query, key, value, attn_mask, is_causal, scale, True, dropout_p)
    return out, query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


PACKAGED = Packaged(
    record=record,
    stock_forms={
        "dsl_kernels::attention": _inference_op,
        "dsl_kernels::attention_forward": _forward_op,
    },
)
