"""Attention's backward kernels, with a spec's expressions and their derivatives compiled in."""

from typing import Any

from dsl_kernels.ops.attention.kernels.backward import build as backward
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.ops.flex_attention.kernels.gradient import DifferentiableFunction
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    learned = tuple(int(name[1:]) for name in str(dict(spec.rung).get("learned", "")).split())
    score_function = DifferentiableFunction.of(spec, "score_mod", learned=learned)
    return backward.build(spec, DeviceFunction.of(spec, "mask_mod"), score_function)
