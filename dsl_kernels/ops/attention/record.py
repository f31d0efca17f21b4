"""The forward launch as data: for decoding, where each step has a new size, and for packages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dsl_kernels import Buffer, LaunchRecord, Spec
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import dense_mask, layouts, shapes
from dsl_kernels.policy.attention import AttentionCall, plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, Call, Rung
from dsl_kernels.policy.attention.plans import MaskSummary
from dsl_kernels.policy.strided import dense_strides

_NOTHING = (0,)
_HEADS_INSIDE_ROWS = (0, 2, 1, 3)


def launch_record(
    spec: Spec, call: AttentionCall, device: torch.device, query: Any, *args: Any, **kwargs: Any
) -> LaunchRecord | None:
    """Stock's choice of backend cannot be traced, and it sets the result's strides.

    With one query, and heads inside the batch, all backends put each element in the same place.
    They differ only in the strides of dimensions of size 1.
    """
    if call.q_len != 1 or call.dims != 4 or call.causal:
        return None
    if not 1 < query.stride(1) <= query.stride(0):
        return None
    return laid_out_record([_HEADS_INSIDE_ROWS], spec, call, device, query, *args, **kwargs)


def laid_out_record(
    dim_orders: Sequence[Sequence[int]],
    spec: Spec,
    call: AttentionCall,
    device: torch.device,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> LaunchRecord | None:
    """The result has its dimensions in the given order, except that its rows are dense."""
    if call.dims != 4:
        return None
    operands, shape = (query, key, value), shapes.result_shape(query, value)
    strides = dense_strides(shape, [3, *(dim for dim in reversed(dim_orders[0]) if dim != 3)])
    given = [*map(layouts.layout_of, operands), (shape, strides)]
    if any(each.misalignment for each in operands) or not all(map(layouts.is_usable, given)):
        return None

    rung, problem = Rung.of(spec), layouts.forward_problem(given, is_causal)
    mask, summary = _mask_arguments(attn_mask, query, key, rung)
    plan = plans.plan(problem, rung, summary, host.gpu(device))

    out: Any = Buffer(shape, strides, query.dtype)
    scratch: Any = Buffer([plan.scratch_bytes], [1], torch.uint8) if plan.scratch_bytes else 0
    arguments = Call(
        query=query,
        key=key,
        value=value,
        out=out,
        lse=0,
        statistics=0,
        scratch=scratch,
        scale=call.head_dim**-0.5 if scale is None else scale,
        problem=problem,
        plan=plan,
        dropout=NO_DROPOUT,
        mask=mask,
        captured=_NOTHING,
    )
    return LaunchRecord(arguments=(arguments, LaunchRecord.STREAM), results=[out])


def _mask_arguments(mask: Any, query: Any, key: Any, rung: Rung) -> tuple[Any, MaskSummary]:
    if mask is None:
        return _NOTHING, plans.NO_SUMMARY
    layout, summary, gather, copy_elements = dense_mask.plan_for(mask, query, key, rung)
    if not rung.is_additive:
        return (mask, layout), summary
    if not copy_elements:
        return (mask, layout, gather), summary
    copy = Buffer([copy_elements], [1], mask.dtype)
    return (copy, layout, gather._replace(source=mask)), summary
