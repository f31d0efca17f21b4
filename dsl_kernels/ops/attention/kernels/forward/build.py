"""From a spec to what the compile worker compiles."""

from typing import Any

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.entry import entry
from dsl_kernels.ops.attention.kernels.forward.long_query import LongQuery
from dsl_kernels.ops.attention.kernels.forward.parts import Merge
from dsl_kernels.ops.attention.kernels.forward.short_query import ShortQuery
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.policy.attention.arguments import Call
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
    variant = Variant.of(spec, mask_function, score_function)
    family = LongQuery if variant.rung.family == "long" else ShortQuery
    return entry(spec, variant, family(variant).launch, Call, _KERNELS)
