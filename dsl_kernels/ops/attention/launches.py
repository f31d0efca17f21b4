"""The arguments of both passes' kernels, for the records of every op that runs them.

Fields that a caller leaves out are those of a call with no mask, no dropout and no functions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Buffer, Computed, LaunchRecord, Spec
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import layouts
from dsl_kernels.ops.attention.layouts import View, by_key, by_query
from dsl_kernels.policy.attention import Shape, backward_plans, plans
from dsl_kernels.policy.attention.arguments import NO_DROPOUT, Call, Rung
from dsl_kernels.policy.attention.backward_arguments import (
    NO_MASK_GRADIENT,
    BackwardCall,
    GradientStrides,
)
from dsl_kernels.policy.attention.plans import NO_SUMMARY, MaskSummary
from dsl_kernels.runtime import compat

NOTHING = (0,)

_DEFAULTS: dict[str, Any] = {"dropout": NO_DROPOUT, "captured": NOTHING}
_FORWARD_DEFAULTS: dict[str, Any] = _DEFAULTS | {"lse": 0, "statistics": 0}
_BACKWARD_DEFAULTS: dict[str, Any] = _DEFAULTS | {
    "forward_states": 0,
    "grad_lse": 0,
    "mask_gradient": NO_MASK_GRADIENT,
    "capture_gradients": NOTHING,
}


class Masking(NamedTuple):
    arguments: tuple[Any, ...] = NOTHING
    summary: MaskSummary = NO_SUMMARY
    planes: tuple[int, ...] = ()
    """Of a mask tensor: its batches, heads and queries. A size is 1 where it is broadcast."""


NO_MASK = Masking()


class Forward(NamedTuple):
    arguments: tuple[Any, ...]
    result: Buffer
    tiles: Buffer | None
    """The scratch, if the launch leaves the states of the mask's tiles there."""


def forward(
    spec: Spec,
    call: Shape,
    device: torch.device,
    operands: Sequence[Any],
    result: Buffer,
    scale: float | None,
    mask: Masking = NO_MASK,
    *,
    causal: bool = False,
    **fields: Any,
) -> Forward:
    """`fields` are those of the kernel's `Call`. The result has the layout of `result`."""
    query, key, value = layouts.operands(call, *operands)
    out, result = layouts.writable(result, by_query(call, result))
    problem = layouts.problem_of(query, key, value, out, causal)
    if problem.key.head == 0 and problem.value.head == 0:  # K and V are one head, expanded.
        problem = problem._replace(group=problem.heads)
    if causal:
        problem = problem._replace(kv_len=min(problem.kv_len, problem.q_len))
    plan = plans.plan(problem, Rung.of(spec), mask.summary, host.gpu(device))
    scratch: Any = Buffer([plan.scratch_bytes], [1], torch.uint8) if plan.scratch_bytes else None
    arguments = Call(
        query=query.memory,
        key=key.memory,
        value=value.memory,
        out=out.memory,
        scratch=scratch,
        scale=call.head_dim**-0.5 if scale is None else scale,
        problem=problem,
        plan=plan,
        mask=mask.arguments,
        **_FORWARD_DEFAULTS | fields,
    )
    tiles = scratch if plan.prepares and mask.summary.state_bytes else None
    return Forward((arguments, LaunchRecord.STREAM), result, tiles)


def backward(
    spec: Spec,
    call: Shape,
    device: torch.device,
    inputs: Sequence[Any],
    statistics: Any,
    scale: float | None,
    mask: Masking = NO_MASK,
    *,
    causal: bool = False,
    **fields: Any,
) -> LaunchRecord:
    """The launch that gives the gradients of q, k and v.

    `inputs` are those three, the output and its gradient. `fields` are those of `BackwardCall`.
    """
    rung, gpu, is_fixed = Rung.of(spec), host.gpu(device), compat.is_deterministic()
    query, key, value = layouts.operands(call, *inputs[:3])
    out, grad_out = (layouts.readable(each, by_query(call, each)) for each in inputs[3:])
    problem = layouts.problem_of(query, key, value, out, causal)
    plan = backward_plans.plan(problem, rung, mask.summary, gpu, deterministic=is_fixed)
    parts = plan.head_parts * plan.query_parts
    written, results = zip(
        _gradient(inputs[0], by_query(call, inputs[0]), 1),
        *(_gradient(each, by_key(call, each), parts) for each in inputs[1:3]),
        strict=True,
    )
    are_wanted = [name in rung.gradients for name in "qkv"]
    dq, dk, dv = (x.memory if wanted else 0 for x, wanted in zip(written, are_wanted, strict=True))
    scratch: Any = Buffer([plan.scratch_bytes], [1], torch.uint8) if plan.scratch_bytes else None
    arguments = BackwardCall(
        query=query.memory,
        key=key.memory,
        value=value.memory,
        out=out.memory,
        statistics=host.contiguous(statistics),
        grad_out=grad_out.memory,
        grad_query=dq,
        grad_key=dk,
        grad_value=dv,
        scratch=scratch,
        scale=call.head_dim**-0.5 if scale is None else scale,
        problem=problem,
        gradient_strides=GradientStrides(grad_out.rows, *(each.rows for each in written)),
        plan=plan,
        mask=mask.arguments,
        **_BACKWARD_DEFAULTS | fields,
    )
    return LaunchRecord(
        arguments=(arguments, LaunchRecord.STREAM),
        results=[x if wanted else None for x, wanted in zip(results, are_wanted, strict=True)],
    )


def _gradient(x: Any, shape: tuple[int, ...], parts: int) -> tuple[View, Buffer | Computed]:
    """What the kernel writes, and the gradient. It has the strides of `x`, which saves a copy."""
    strides = layouts.like(x)
    if parts == 1:
        return layouts.writable(Buffer(x.shape, strides, x.dtype), shape)
    terms = Buffer.dense((shape[0], shape[1] * parts, *shape[2:]), x.dtype)
    return View.of(terms), Computed(_sum_parts, terms, Buffer(x.shape, strides, x.dtype))


def _sum_parts(parts: Tensor, out: Tensor) -> Tensor:
    return torch.sum(parts.view(*out.shape[:-2], -1, *out.shape[-2:]), -3, out=out)
