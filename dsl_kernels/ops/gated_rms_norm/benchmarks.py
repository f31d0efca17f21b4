"""The gated norms that `dsl-kernels bench` times, and that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from random import Random

from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import as_accurate, both_passes, random_tensor
from dsl_kernels.ops.gated_rms_norm.binding import gated_rms_norm
from dsl_kernels.policy.gated_rms_norm import GatedNormCall
from dsl_kernels.policy.rows.layouts import ITEM_SIZES


def cases() -> Iterator[Case]:
    for gradients in "", "xgw":
        call = functools.partial(GatedNormCall, gradients=gradients)
        yield case(call((8192 * 32, 128)))
        yield case(call((512 * 16, 128)))
        yield case(call((8192, 4096), gate_first=True))
        yield case(call((8192, 8192), groups=8, gate_first=True))
        yield case(call((8192, 4096), "float32", gate_first=True))


def case(call: GatedNormCall, rng: Random | None = None) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        return (
            random_tensor(call.shape, call.dtype, requires_grad="x" in call.gradients),
            random_tensor(call.shape, call.dtypes["gate"], requires_grad="g" in call.gradients),
            random_tensor(
                call.shape[-1:], call.dtypes["weight"], requires_grad="w" in call.gradients
            ),
        )

    form = functools.partial(gated_rms_norm, groups=call.groups, gate_first=call.gate_first)
    order = "gate_first" if call.gate_first else "gate_last"
    labels = order, call.groups > 1 and "groups", call.gradients and "training", call.dtype
    return Case(
        name="-".join(str(each) for each in labels if each),
        dtype=call.dtype,
        shape=" x ".join(map(str, call.shape)),
        inputs=inputs,
        run=both_passes(form),
        check=functools.partial(as_accurate, both_passes(form)),
        bytes=(8 if call.gradients else 3) * math.prod(call.shape) * ITEM_SIZES[call.dtype],
    )


def draw(rng: Random) -> GatedNormCall:
    groups, size = rng.choice([1, 1, 8]), 8 * log_uniform(rng, 4, 512)
    shape = log_uniform(rng, 1, 2**26 // (groups * size)), groups * size
    dtype, gate_first = rng.choice(["bfloat16", "bfloat16", "float32"]), rng.random() < 0.5
    return GatedNormCall(shape, dtype, groups, gate_first, gradients=rng.choice(["", "xg", "xgw"]))


TRIALS = Trials(draw=draw, case=case, calls=100)
