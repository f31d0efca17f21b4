"""The compiled entry of a thin product."""

from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import can_start_early, name_kernel, placeholder
from dsl_kernels.ops.thin_linear.kernels.block import Variant
from dsl_kernels.ops.thin_linear.kernels.norm import Normalize
from dsl_kernels.ops.thin_linear.kernels.product import Product
from dsl_kernels.policy.spec import Spec
from dsl_kernels.policy.thin_linear.arguments import Problem, read_rung


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    variant = Variant(FLOATS[spec.dtype], *read_rung(spec), can_start_early(spec.arch))
    name_kernel(Normalize.kernel, "ThinNorm", spec.dtype)
    name_kernel(Product.kernel, "ThinLinear", variant.tiling.rows, variant.norm, spec.dtype)

    @cute.jit
    def launch(problem: Problem, stream: CUstream) -> None:
        if cutlass.const_expr(variant.norm == "before"):
            Normalize(variant).launch(problem, stream)
        Product(variant).launch(problem, stream)

    return launch, (placeholder(Problem), cute.runtime.make_fake_stream())
