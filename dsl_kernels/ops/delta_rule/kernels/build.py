"""From a spec to what the compile worker compiles."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.delta_rule.kernels.gradients import Gradients
from dsl_kernels.ops.delta_rule.kernels.prepare import Prepare
from dsl_kernels.ops.delta_rule.kernels.scan import Scan
from dsl_kernels.ops.delta_rule.kernels.step import Step
from dsl_kernels.ops.delta_rule.kernels.tiles import Variant
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import can_start_early, name_kernel, placeholder
from dsl_kernels.policy.delta_rule import BACKWARD
from dsl_kernels.policy.delta_rule.arguments import BackwardCall, Call, StepCall
from dsl_kernels.policy.spec import Spec


@dataclass(frozen=True)
class Forward:
    variant: Variant

    @cute.jit
    def __call__(self, call: Call, stream: CUstream) -> None:
        Prepare(self.variant).launch(call, stream)
        Scan(self.variant, "forward").launch(call, stream)


@dataclass(frozen=True)
class Backward:
    variant: Variant

    @cute.jit
    def __call__(self, call: BackwardCall, stream: CUstream) -> None:
        # It reads no values, and clears the padding of `out`, which here is v's gradient.
        Prepare(self.variant).launch(call.reverse, stream)
        Scan(self.variant, "replay").launch(call.replay, stream)
        Scan(self.variant, "reverse").launch(call.reverse, stream)
        Gradients(self.variant).launch(call, stream)


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung: dict[str, Any] = dict(spec.rung)
    variant = Variant(FLOATS[spec.dtype], rung["width"])
    for kind in Prepare, Scan, Gradients, Step:
        name_kernel(kind.kernel, "DeltaRule", kind.__name__.lower(), spec.dtype, variant.width)
    stream = cute.runtime.make_fake_stream()
    if spec.op == BACKWARD:
        return Backward(variant), (placeholder(BackwardCall), stream)
    if rung["family"] == "step":
        return Step(variant, can_start_early(spec.arch)), (placeholder(StepCall), stream)
    return Forward(variant), (placeholder(Call), stream)
