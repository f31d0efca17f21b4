"""Hands a mask tensor to the kernels of either pass, and takes its gradient from them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Computed
from dsl_kernels.ops.attention import fixed_point
from dsl_kernels.ops.attention.arguments import BackwardArguments
from dsl_kernels.ops.attention.folding import Folding
from dsl_kernels.ops.attention.launches import NO_MASK, Masking
from dsl_kernels.ops.attention.layouts import View
from dsl_kernels.policy.attention import AttentionCall, dense_masks
from dsl_kernels.policy.attention.arguments import COUNTER_BYTES, QUERY_TILE, RowStrides, Rung
from dsl_kernels.policy.attention.backward_arguments import MaskGradient
from dsl_kernels.policy.attention.plans import MaskSummary
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat

_SHOWS, _PARTIAL = 1, 3  # tile states, as in `kernels/masks/base.py`


def of_tensor(mask: Any, call: AttentionCall, rung: Rung, operands: Any) -> Masking:
    if mask is None:
        return NO_MASK
    view = _by_score(View.of(mask), call, operands)
    if view is None:
        copy = Buffer.copy_of(mask, shape=foldable_shape(mask, operands))
        view = _by_score(View.of(copy), call, operands)
    assert view is not None
    return _masking(view, rung, mask.dtype)


def of_tiles(planes: Any, call: AttentionCall, rung: Rung) -> Masking:
    """A boolean mask that the backward reads from the forward's bits, and so has no address."""
    strides = *(int(size > 1) for size in planes), 1
    return _masking(View(None, _scores(call), strides), rung, torch.bool)


def unpacked(tiles: Tensor, planes: Any, kv_len: int, key_tile: int) -> Tensor:
    """The boolean mask that a forward's scratch holds, in torch ops."""
    batches, heads, queries = planes
    grid = batches, heads, ceil_div(queries, QUERY_TILE), ceil_div(kv_len, key_tile)
    start, count = MaskSummary(math.prod(grid)).data_offset, math.prod(planes) * grid[3]
    states = tiles[COUNTER_BYTES:][: math.prod(grid)].view(*grid, 1) & _PARTIAL
    states = states.repeat_interleave(QUERY_TILE, 2)[:, :, :queries]
    packed = tiles[start:][: count * key_tile // 8].view(*planes, grid[3], -1, 1)
    bits = (packed >> torch.arange(8, dtype=torch.uint8, device=tiles.device) & 1).flatten(-2)
    return torch.where(states == _PARTIAL, bits != 0, states == _SHOWS).flatten(-2)[..., :kv_len]


def gradient(given: BackwardArguments, call: AttentionCall) -> tuple[MaskGradient, Any]:
    """The kernel's argument, and the gradient.

    That of a broadcast mask is summed with atomic additions. In deterministic mode these add
    fixed-point integers, whose sum does not depend on the order.
    """
    mask = given.attn_mask
    shape, factor = foldable_shape(mask, given.operands), None
    total: Any
    result: Buffer | Computed
    if call.mask_gradient == "full":
        total = result = Buffer.dense(shape, mask.dtype)
    else:
        if compat.is_deterministic():
            terms = math.prod(_scores(call)) // math.prod(shape) / (1 - given.dropout_p)
            factor = Computed(_fixed_point_factor, given.value, given.out, given.grad_out, terms)
        total = Computed(_zeros, mask, shape, torch.int64 if factor else torch.float32)
        result = Computed(_rounded, total, factor, mask.dtype)
    view = _by_score(View(total, shape, dense_strides(shape)), call, given.operands)
    assert view is not None
    *strides, key_stride = view.expanded(view.shape).strides
    return MaskGradient(total, RowStrides(*strides), key_stride, factor), result  # type: ignore[arg-type]


def _masking(mask: View, rung: Rung, dtype: torch.dtype) -> Masking:
    layout, summary, gather, copied = dense_masks.plan(mask.shape, mask.strides, rung)
    planes = layout.grid.batches, layout.grid.heads, layout.queries
    if not rung.is_additive:
        return Masking((mask.memory, layout), summary, planes)
    if not copied:
        return Masking((mask.memory, layout, gather), summary, planes)
    arguments = Buffer([copied], [1], dtype), layout, gather._replace(source=mask.memory)
    return Masking(arguments, summary, planes)


def _scores(call: AttentionCall) -> tuple[int, ...]:
    return call.batch, call.heads, call.q_len, call.kv_len


def _by_score(mask: View, call: AttentionCall, operands: Any) -> View | None:
    return mask.expanded((*operands[0].shape[:-1], call.kv_len)).reshaped(_scores(call))


def foldable_shape(mask: Any, operands: Any) -> tuple[int, ...]:
    """The least shape that the mask expands to whose dimensions fold into four."""
    if operands[0].ndim == 4:
        return tuple(mask.shape)
    folding = Folding.of(operands, mask)
    assert isinstance(folding, Folding)
    return folding.expanded(mask)


def _zeros(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype)


def _rounded(total: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (total if factor is None else total / factor).to(dtype)


def _fixed_point_factor(value: Tensor, out: Tensor, grad_out: Tensor, terms: float) -> Tensor:
    """The bound on a sum comes from |dS| <= |dO| * (|V| + |O|)."""
    v, o, do = (torch.linalg.vector_norm(x, math.inf).double() for x in (value, out, grad_out))
    return fixed_point.scale_for(do * (v + o) * (value.shape[-1] * terms))
