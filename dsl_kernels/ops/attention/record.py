"""A decoding step's launch as data, since each step has one more key than the last."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend

from dsl_kernels import Buffer, LaunchRecord, Spec
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import dense_mask, layouts, shapes
from dsl_kernels.policy.attention import AttentionCall, plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, Call, Rung

_NOTHING = (0,)


def launch_record(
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
    """Stock's choice of backend cannot be traced, and it sets the result's strides.

    With one query, and heads inside the batch, all backends put each element in the same place.
    They differ only in the strides of dimensions of size 1.
    """
    operands = query, key, value
    if call.q_len != 1 or call.dims != 4 or is_causal or not 1 < query.stride(1) <= query.stride(0):
        return None
    strides = shapes.stock_strides(query, value, SDPBackend.EFFICIENT_ATTENTION)
    shape = shapes.result_shape(query, value)
    given = [*map(layouts.layout_of, operands), (shape, strides)]
    if any(each.misalignment for each in operands) or not all(map(layouts.is_usable, given)):
        return None

    rung, problem = Rung.of(spec), layouts.forward_problem(given, causal=False)
    mask: tuple[Any, ...] = _NOTHING
    summary = plans.NO_SUMMARY
    if attn_mask is not None:
        layout, summary, gather, _ = dense_mask.plan_for(attn_mask, query, key, rung)
        mask = (attn_mask, layout, gather) if rung.is_additive else (attn_mask, layout)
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
