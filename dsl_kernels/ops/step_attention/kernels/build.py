"""From a spec to what the compile worker compiles."""

from typing import Any

from cutlass import cute

from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.step_attention.kernels.attend import Attend
from dsl_kernels.ops.step_attention.kernels.parts import Merge
from dsl_kernels.ops.step_attention.kernels.share import Variant
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.step_attention.arguments import Call


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung: dict[str, Any] = dict(spec.rung)
    variant = Variant(FLOATS[spec.dtype], FLOATS[rung["table"]], rung["size"])
    name_kernel(Attend.kernel, "StepAttention", spec.dtype, variant.size)
    name_kernel(Merge.kernel, "StepAttention", "merge", spec.dtype, variant.size)
    return Attend(variant), (placeholder(Call), cute.runtime.make_fake_stream())
