"""From a call's tensors to the arguments that both passes give their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch

from dsl_kernels import Buffer, Computed, misalignment
from dsl_kernels.ops import host
from dsl_kernels.ops.delta_rule.formula import Arguments
from dsl_kernels.policy import delta_rule as policy
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.delta_rule.arguments import (
    CHUNK,
    FACTORS,
    Call,
    Gating,
    Numbers,
    Prepared,
    Problem,
    Rates,
    Rows,
    States,
    StepCall,
    Vectors,
)
from dsl_kernels.policy.strided import VECTOR_BYTES, dense_strides


def scan_call(call: DeltaCall, device: torch.device, given: Any, states: States, out: Rows) -> Call:
    records = call.slots * call.heads
    matrices: Any = Buffer.dense((records, CHUNK, 2 * CHUNK), given.q.dtype)
    factors: Any = Buffer.dense((records, FACTORS), torch.float32)
    gating = _gating(given, _numbers(given.g, torch.float32))
    vectors, strips = vectors_of(given), policy.strips(call, host.gpu(device))
    prepared = Prepared(matrices, factors)
    return Call(_problem(call, given), vectors, gating, states, out, prepared, strips, vectors)


def step_call(
    call: DeltaCall, given: Any, states: States, out: Rows, a_log: Any = None, dt_bias: Any = None
) -> StepCall:
    g, *rates = (_numbers(each, given.q.dtype) for each in (given.g, a_log, dt_bias))
    problem, gating = _problem(call, given), _gating(given, g)
    return StepCall(problem, vectors_of(given), gating, Rates(*rates), states, out)


def _problem(call: DeltaCall, given: Any) -> Problem:
    offsets = given.cu_seqlens
    return Problem(
        *(call.batch, call.length, call.key_heads, call.heads, call.key_size, call.value_size),
        sequences=call.sequences,
        slots=call.slots,
        offsets=host.contiguous(offsets),
        offset_words=0 if offsets is None else offsets.element_size() // 4,
        values_first=int(given.values_first),
    )


def _gating(given: Any, g: Numbers) -> Gating:
    beta = _numbers(given.beta, given.q.dtype)
    return Gating(g, beta, int(given.normalises), given.scale, float(bool(given.erases)))


def _numbers(x: Any, narrow: torch.dtype) -> Numbers:
    """`x` in float32, unless it has the dtype `narrow`."""
    dtype = narrow if x is not None and x.dtype == narrow else torch.float32
    return Numbers(host.contiguous(x, dtype), int(dtype == torch.float32))


def vectors_of(given: Arguments) -> Vectors:
    return Vectors(*(rows_of(x, x.shape) for x in given[:3]))


def rows_of(x: Any, shape: Sequence[int]) -> Rows:
    """`x` in place if its rows are contiguous and aligned, and otherwise a copy."""
    if isinstance(x, (Buffer, Computed)):
        return Rows(cast(Any, x), *dense_strides(shape)[:3])
    strides = [x.stride(i) if x.shape[i] > 1 else x.shape[3] for i in range(3)]
    multiple = VECTOR_BYTES // x.element_size()
    if x.stride(3) != 1 or misalignment(x) or any(each == 0 or each % multiple for each in strides):
        return rows_of(Buffer.copy_of(x), shape)
    return Rows(x, *strides)


def state_of(x: Any) -> Any:
    """`x` if it is None, or float32, contiguous and aligned. Otherwise a copy."""
    if x is not None and misalignment(x):
        return Buffer.copy_of(x, dtype=torch.float32)
    return host.contiguous(x, torch.float32)
