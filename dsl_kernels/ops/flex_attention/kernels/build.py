"""Attention's kernels, with a spec's expressions compiled in."""

from typing import Any

from dsl_kernels.ops.attention.kernels.forward import build as attention
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung = dict(spec.rung)
    mask_function, score_function = (
        DeviceFunction(str(rung[name])) if name in rung else None
        for name in ("mask_mod", "score_mod")
    )
    return attention.build(spec, mask_function, score_function)
