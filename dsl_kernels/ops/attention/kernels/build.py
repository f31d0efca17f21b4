"""From a spec to what the compile worker compiles."""

from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from dsl_kernels.ops.attention.kernels.call import Call, Variant
from dsl_kernels.ops.attention.kernels.long_query import LongQuery
from dsl_kernels.ops.attention.kernels.parts import Merge
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.ops.attention.kernels.scores import mask_class
from dsl_kernels.ops.attention.kernels.short_query import ShortQuery
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.policy.attention_launch import Plan, Problem, key_tile
from dsl_kernels.policy.spec import Spec

_KERNELS = {
    "prepare": Prepare.kernel,
    "long": LongQuery.kernel,
    "short": ShortQuery.kernel,
    "merge": Merge.kernel,
}


def build(
    spec: Spec, mask_function: Any = None, score_function: Any = None
) -> tuple[Any, tuple[Any, ...]]:
    rung = dict(spec.rung)
    width, mask = int(rung["width"]), str(rung["mask"])
    variant = Variant(
        FLOATS[spec.dtype], width, mask, key_tile(spec), mask_function, score_function
    )
    for name, kernel in _KERNELS.items():
        name_kernel(kernel, "Attention", name, spec.dtype, width, mask)
    family = (LongQuery if rung["family"] == "long" else ShortQuery)(variant)

    @cute.jit
    def launch(
        query: Int64,
        key: Int64,
        value: Int64,
        out: Int64,
        log_sums: Int64,
        scratch: Int64,
        scale: Float32,
        problem: tuple,
        plan: tuple,
        mask: tuple,
        captured: tuple,
        stream: CUstream,
    ) -> None:
        addresses = query, key, value, out, log_sums, scratch
        family.launch(Call._make((*addresses, scale, problem, plan, mask, captured)), stream)

    return launch, (
        *[Int64(0)] * 6,
        Float32(1),
        placeholder(Problem),
        placeholder(Plan),
        mask_class(variant).placeholder(variant),
        score_function.fake_arguments() if score_function else (Int32(0),),
        cute.runtime.make_fake_stream(),
    )
