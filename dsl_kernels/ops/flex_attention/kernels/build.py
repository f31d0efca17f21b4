"""Attention's kernels, with a spec's expressions compiled in."""

from typing import Any

from dsl_kernels.ops.attention.kernels.forward import build as forward
from dsl_kernels.ops.flex_attention.kernels.expression import DeviceFunction
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    return forward.build(
        spec, DeviceFunction.of(spec, "mask_mod"), DeviceFunction.of(spec, "score_mod")
    )
