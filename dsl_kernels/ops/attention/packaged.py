"""What takes the place of `scaled_dot_product_attention` in a package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import LaunchRecord, Packaged, Spec
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.arguments import Arguments
from dsl_kernels.ops.attention.record import record_of
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat


def record(
    dim_orders: Sequence[Sequence[int]],
    spec: Spec,
    call: AttentionCall,
    device: torch.device,
    *args: Any,
    **kwargs: Any,
) -> LaunchRecord:
    """The result's dimensions have the order that the program expects, but its rows are dense."""
    given = Arguments(*args, **kwargs)
    shape, last = shapes.result_shape(given.query, given.value), given.query.ndim - 1
    order = [last, *(dim for dim in reversed(dim_orders[0]) if dim != last)]
    return record_of(spec, call, device, given, dense_strides(shape, order), may_pack=False)


def _forward_op(query: Tensor, key: Tensor, value: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """Stock's equivalent of `dsl_kernels::attention_forward`.

    Export leaves that op in the program where weights require gradients. The statistics stay
    uninitialised, since only a backward pass reads them. Inductor removes the copy into the layout
    that the program was traced with, where it is not needed.
    """
    mask, _, dropout_p, is_causal, scale = args
    result = compat.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=True
    )
    out = torch.ops.aten.copy(shapes.new_result(query, value), result)
    return out, query.new_empty((*query.shape[:3], 2), dtype=torch.float32)


PACKAGED = Packaged(
    record=record,
    stock_forms={
        "dsl_kernels::attention_forward": _forward_op,
        "dsl_kernels::attention_mask": torch.ops.aten.alias.default,
    },
)
