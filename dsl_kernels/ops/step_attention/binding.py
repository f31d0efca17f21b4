"""A decoding step's attention on the torch side: its op, and its direct function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Buffer, Decline, LaunchRecord, Op, Spec, direct, misalignment, register
from dsl_kernels.ops import host
from dsl_kernels.ops.attention.shapes import is_served_scale
from dsl_kernels.ops.step_attention import formula
from dsl_kernels.ops.step_attention.formula import Arguments
from dsl_kernels.policy import step_attention as policy
from dsl_kernels.policy.step_attention import StepCall, plans
from dsl_kernels.policy.step_attention.arguments import (
    PART_EXTRA,
    Cache,
    Call,
    Norm,
    PerSequence,
    Rotation,
    Source,
)
from dsl_kernels.policy.strided import VECTOR_BYTES


def describe(*args: Any) -> StepCall | Decline:
    given = Arguments(*args)
    for check in _token_problem, _cache_problem, _mask_problem, _norm_problem, _table_problem:
        if problem := check(given):
            return Decline(problem)
    if not is_served_scale(given.scale):
        return Decline("scale is not a positive number within float32's normal range")
    (batch, heads, _, size), (_, key_heads, capacity, _) = given.q.shape, given.keys.shape
    weight = next(iter(_weights(given)), None)
    dtype, weight_dtype, table_dtype = (
        None if x is None else host.dtype_name(x.dtype) for x in (given.q, weight, given.cos)
    )
    return StepCall(batch, heads, key_heads, size, capacity, str(dtype), weight_dtype, table_dtype)


def _token_problem(given: Arguments) -> str | None:
    q, k, v = given[:3]
    if any(x.ndim != 4 or x.shape[2] != 1 or x.stride(3) != 1 for x in (q, k, v)):
        return "q, k and v must be [batch, heads, 1, size], with a contiguous last dimension"
    if not (k.shape == v.shape and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])):
        return "k and v must have one shape, with q's batch and head size"
    if any(x.dtype != q.dtype for x in (k, v, given.keys, given.values)):
        return "q, k, v and the caches must have one dtype"
    if any(getattr(x, "device", q.device) != q.device for x in given):
        return "the tensors must all be on one device, and that includes slot"
    return None


def _cache_problem(given: Arguments) -> str | None:
    (batch, heads, _, size), keys, values = given.k.shape, given.keys, given.values
    if keys.ndim != 4 or not keys.shape == values.shape == (batch, heads, keys.shape[2], size):
        return "the caches must be [batch, key heads, capacity, size]"
    if any(misalignment(x) or not x.is_contiguous() for x in (keys, values)):
        return f"the caches must be contiguous, and aligned to {VECTOR_BYTES} bytes"
    if given.slot.numel() != 1 or given.slot.dtype != torch.int64:
        return "slot must be one int64"
    return None


def _mask_problem(given: Arguments) -> str | None:
    if (mask := given.mask) is None:
        return None
    if mask.dtype != torch.bool or not _has_rows(mask, given.q, given.keys.shape[2]):
        return "the mask must be boolean and [batch or 1, 1, 1, capacity], with contiguous rows"
    if misalignment(mask) or _per_sequence(mask).batch_stride % VECTOR_BYTES:
        return f"the mask's rows must be aligned to {VECTOR_BYTES} bytes"
    return None


def _norm_problem(given: Arguments) -> str | None:
    weights = _weights(given)
    for x in weights:
        if x.shape != given.q.shape[3:] or x.dtype != weights[0].dtype or not x.is_contiguous():
            return "the norm's weights must be contiguous and [size], and have one dtype"
    return None


def _table_problem(given: Arguments) -> str | None:
    if (cos := given.cos) is None:
        return None
    if (sin := given.sin) is None or sin.dtype != cos.dtype:
        return "cos and sin must have one dtype"
    if cos.ndim != 4 or not all(_has_rows(x, given.q, cos.shape[3]) for x in (cos, sin)):
        return "cos and sin must be [batch or 1, 1, 1, rotated], with contiguous rows"
    if (rotated := _rotated(given)) % 2 or rotated > given.q.shape[3]:
        return "the rotated part must be even, and no larger than the head"
    return None


def _has_rows(x: Tensor, q: Tensor, length: int) -> bool:
    """Whether `x` has a contiguous row for each sequence, or one row for them all."""
    return x.shape[1:] == (1, 1, length) and x.shape[0] in (1, q.shape[0]) and x.stride(3) == 1


def _weights(given: Arguments) -> list[Tensor]:
    weights = () if given.eps is None else (given.q_weight, given.k_weight)
    return [x for x in weights if x is not None]


def _rotated(given: Arguments) -> int:
    return 0 if given.cos is None else given.cos.shape[3] * (2 if given.per_pair else 1)


def _per_sequence(x: Any) -> PerSequence:
    return PerSequence(x, 0 if x is None or x.shape[0] == 1 else x.stride(0))


def launch_record(spec: Spec, call: StepCall, device: torch.device, *args: Any) -> LaunchRecord:
    given: Any = Arguments(*args)
    plan = plans.plan(call.batch * call.passes, call.capacity, call.size, host.gpu(device))
    keys: Any = Buffer.dense(given.keys.shape, given.keys.dtype, into=given.keys)
    values: Any = Buffer.dense(given.values.shape, given.values.dtype, into=given.values)
    out: Any = Buffer.dense(given.q.shape, given.q.dtype)
    parts = call.batch, call.heads, plan.clusters, call.size + PART_EXTRA
    scratch: Any = Buffer.dense(parts, torch.float32) if plan.clusters > 1 else None
    norm = Norm(0, 0, 0, 0.0, 0.0)
    if given.eps is not None:
        norm = Norm(1, given.q_weight, given.k_weight, given.eps, given.weight_offset)
    q, k, v = (Source(x, x.stride(0), x.stride(1)) for x in given[:3])
    form = int(given.interleaved), int(given.per_pair)
    arguments = Call(
        batch=call.batch,
        key_heads=call.key_heads,
        group=call.group,
        scale=given.scale,
        q=q,
        k=k,
        v=v,
        cache=Cache(keys, values, given.slot, call.capacity, int(given.is_cache_settled)),
        mask=_per_sequence(given.mask),
        norm=norm,
        rotation=Rotation(_rotated(given) // 2, *form, *map(_per_sequence, (given.cos, given.sin))),
        out=out,
        scratch=scratch,
        plan=plan,
    )
    return LaunchRecord(arguments=(arguments, LaunchRecord.STREAM), results=[out])


OP = register(
    Op(
        name=policy.OP,
        call=StepCall,
        decide=policy.decide,
        grid=policy.grid,
        common=policy.is_common,
        builder="dsl_kernels.ops.step_attention.kernels.build:build",
        describe=describe,
        launch_record=launch_record,
        transparent=True,
        schema="(Tensor q, Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor slot, "
        "Tensor? mask, float scale, Tensor? q_weight, Tensor? k_weight, float? eps, "
        "float weight_offset, Tensor? cos, Tensor? sin, bool interleaved, bool per_pair, "
        "bool is_cache_settled) -> Tensor",
        stock=formula.step_attention,
        benchmarks="dsl_kernels.ops.step_attention.benchmarks:cases",
        features=policy.features,
        trials="dsl_kernels.ops.step_attention.benchmarks:TRIALS",
    )
)
_run = direct(OP)


def step_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slot: Tensor,
    mask: Tensor | None,
    scale: float,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    per_pair: bool = False,
    is_cache_settled: bool = False,
) -> Tensor:
    """Norms and rotates q and k, stores k and v at `slot`, and attends to the cache up to there.

    `is_cache_settled` promises that no kernel still in flight writes to `slot`, the caches or the
    norm's weights. They are then read while the previous kernel is still running.
    """
    norm = q_weight, k_weight, None if eps is None else float(eps), float(weight_offset)
    rotation = cos, sin, interleaved, per_pair
    result: Tensor = _run(
        q, k, v, keys, values, slot, mask, float(scale), *norm, *rotation, is_cache_settled
    )
    return result
