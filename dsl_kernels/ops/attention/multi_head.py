"""The fused layer that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run in eval mode.

Given a mask, stock's version keeps every score in memory. Ours runs the input projection, our
attention kernel and the output projection.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec, launcher, register
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import launches, masks
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention import multi_head as policy
from dsl_kernels.policy.attention.arguments import Rung
from dsl_kernels.policy.attention.multi_head import MultiHeadCall
from dsl_kernels.policy.spec import Moot
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat

# The values of stock's `mask_type` argument.
_BY_POSITION, _BY_KEY, _BY_SCORE = range(3)


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> MultiHeadCall | Decline:
    if need_weights:
        return Decline("need_weights is set, and our kernels never hold the weights")
    if mask is None:
        return Decline(Moot("without a mask, stock calls scaled_dot_product_attention itself"))
    if query.dim() != 3 or num_head <= 0 or embed_dim % num_head:
        return Decline("the query must have three dimensions, and the heads must divide its width")
    (batch, length, _), width = query.shape, embed_dim
    tensors = query, key, value, qkv_weight, qkv_bias, proj_weight, proj_bias
    shapes = [
        *[(batch, length, width)] * 3,
        (3 * width, width),
        (3 * width,),
        (width, width),
        (width,),
    ]
    if [(each.shape, each.dtype) for each in tensors] != [(each, query.dtype) for each in shapes]:
        return Decline("the inputs and parameters do not match in shape or dtype")
    mask_shapes = {
        _BY_POSITION: (length, length),
        _BY_KEY: (batch, length),
        _BY_SCORE: (batch, num_head, length, length),
    }
    if mask_type is None or mask.shape != mask_shapes.get(mask_type):
        return Decline("the mask does not have the shape that mask_type calls for")
    dtype = host.dtype_name(query.dtype)
    return MultiHeadCall(
        batch=batch, heads=num_head, length=length, head_dim=width // num_head, dtype=dtype
    )


def _attention_record(
    spec: Spec, call: MultiHeadCall, device: torch.device, *args: Any
) -> LaunchRecord:
    *operands, visible = args
    inner = AttentionCall(
        batch=call.batch,
        heads=call.heads,
        q_len=call.length,
        kv_len=call.length,
        head_dim=call.head_dim,
    )
    shape = operands[0].shape
    out = Buffer(shape, dense_strides(shape, (3, 1, 2, 0)), operands[0].dtype)
    mask = masks.of_tensor(visible, inner, Rung.of(spec), operands)
    arguments, out, _ = launches.forward(spec, inner, device, operands, out, None, mask)
    return LaunchRecord(arguments=arguments, results=[out])


def bind(kernel: Callable[..., Any], spec: Spec, call: MultiHeadCall, device: torch.device) -> Any:
    attend = launcher(_attention_record, kernel, spec, call, device)
    by_head = call.batch, call.length, -1, call.head_dim

    def launch(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        embed_dim: int,
        num_head: int,
        qkv_weight: Tensor,
        qkv_bias: Tensor,
        proj_weight: Tensor,
        proj_bias: Tensor,
        mask: Tensor,
        need_weights: bool,
        average_attn_weights: bool,
        mask_type: int,
    ) -> tuple[Tensor, None]:
        projected = _project(query, key, value, qkv_weight, qkv_bias)
        q, k, v = projected.view(by_head).transpose(1, 2).chunk(3, 1)
        out = attend(q, k, v, _visible(mask, mask_type))
        return linear(out.transpose(1, 2).flatten(2), proj_weight, proj_bias), None

    return launch


def _project(query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns each token's projected query, key and value, concatenated in the last dimension."""
    if query is key is value:
        return linear(query, weight, bias)
    return torch.cat([*map(linear, (query, key, value), weight.chunk(3), bias.chunk(3))], dim=2)


def _visible(mask: Tensor, mask_type: int) -> Tensor:
    """Converts stock's mask, in which any nonzero value hides a key, to True for visible keys."""
    if mask_type == _BY_KEY:
        mask = mask[:, None, None]
    if 0 in mask.stride():
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    return mask.logical_not()


OP = register(
    Op(
        name=policy.NAME,
        call=MultiHeadCall,
        decide=policy.decide,
        features=policy.features,
        trials="dsl_kernels.ops.attention.multi_head_benchmarks:TRIALS",
        grid=policy.grid,
        common=policy.common,
        builder="dsl_kernels.ops.attention.kernels.forward.build:build",
        transparent=True,
        describe=describe,
        bind=bind,
        stock=compat.overload_named("aten::_native_multi_head_attention"),
        overrides=("aten::_native_multi_head_attention",),
        benchmarks="dsl_kernels.ops.attention.multi_head_benchmarks:cases",
    )
)
