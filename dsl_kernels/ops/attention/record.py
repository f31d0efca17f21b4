"""Forward launch records, for the native hook and for packages."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from dsl_kernels import Buffer, LaunchRecord, Spec
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import dense_mask, layouts, shapes
from dsl_kernels.policy.attention import AttentionCall, packed, plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, Call, Rung
from dsl_kernels.runtime import compat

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
    """Returns a launch record for a call that needs no copy and no reshaping, or else None.

    The result's strides depend on stock's choice of backend, which cannot be traced. So only a
    decoding step has a record for a whole rung. With one query, and a head stride no greater than
    the batch stride, all backends put each element in the same place. They differ only in the
    strides of dimensions of size 1.
    """
    if call.dims != 4 or packed(call, spec):
        return None
    if call.q_len == 1 and 1 < query.stride(1) <= query.stride(0):
        strides = shapes.stock_strides(query, value, SDPBackend.EFFICIENT_ATTENTION)
    elif query.real is not None:
        real = query.real, key.real, value.real, attn_mask and attn_mask.real
        backend = compat.fused_sdp_choice(*real, dropout_p, is_causal, enable_gqa=enable_gqa)
        strides = shapes.stock_strides(query.real, value.real, SDPBackend(backend))
    else:
        return None
    out = Buffer(shapes.result_shape(query, value), strides, query.dtype)
    tensors = query, key, value, attn_mask, out
    views = [None if each is None else View.of(each) for each in tensors]
    return record_of(spec, call, device, scale, *views)


class View(NamedTuple):
    """An input or a buffer, with the shape and strides by which the kernel accesses it."""

    memory: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, memory: Any) -> View:
        strides = memory.strides if isinstance(memory, Buffer) else memory.stride()
        return cls(memory, tuple(memory.shape), tuple(strides))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides


def record_of(
    spec: Spec, call: AttentionCall, device: torch.device, scale: float | None, *views: Any
) -> LaunchRecord | None:
    """Builds a record from views of q, k, v, the mask and the result.

    Returns None if any of them would have to be copied.
    """
    query, key, value, attn_mask, out = views
    given = [layouts.layout_of(each) for each in (query, key, value, out)]
    is_aligned = not any(each.memory.misalignment for each in (query, key, value))
    if not (is_aligned and all(map(layouts.is_usable, given))):
        return None

    rung, problem = Rung.of(spec), layouts.forward_problem(given, call.causal)
    mask, summary = _mask_arguments(attn_mask, query, key, rung)
    plan = plans.plan(problem, rung, summary, host.gpu(device))
    scratch: Any = Buffer([plan.scratch_bytes], [1], torch.uint8) if plan.scratch_bytes else 0
    arguments = Call(
        query=query.memory,
        key=key.memory,
        value=value.memory,
        out=out.memory,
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
    return LaunchRecord(arguments=(arguments, LaunchRecord.STREAM), results=[out.memory])


def _mask_arguments(
    mask: View | None, query: View, key: View, rung: Rung
) -> tuple[tuple[Any, ...], plans.MaskSummary]:
    if mask is None:
        return _NOTHING, plans.NO_SUMMARY
    layout, summary, gather, copy_elements = dense_mask.plan_for(mask, query, key, rung)
    if not rung.is_additive:
        return (mask.memory, layout), summary
    if not copy_elements:
        return (mask.memory, layout, gather), summary
    copy = Buffer([copy_elements], [1], mask.memory.dtype)
    return (copy, layout, gather._replace(source=mask.memory)), summary
