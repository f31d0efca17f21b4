"""From a spec to what the compile worker compiles."""

from typing import Any

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.entry import entry
from dsl_kernels.ops.attention.kernels.forward.long_query import LongQuery
from dsl_kernels.ops.attention.kernels.forward.parts import Merge
from dsl_kernels.ops.attention.kernels.forward.short_query import ShortQuery
from dsl_kernels.ops.attention.kernels.prepare import Prepare
from dsl_kernels.ops.attention.kernels.window.forward import WindowForward
from dsl_kernels.policy.attention.arguments import Call
from dsl_kernels.policy.spec import Spec

_FAMILIES: dict[str, Any] = {"long": LongQuery, "short": ShortQuery, "window": WindowForward}
_KERNELS = {**_FAMILIES, "prepare": Prepare, "merge": Merge}


def build(
    spec: Spec, mask_function: Any = None, score_function: Any = None
) -> tuple[Any, tuple[Any, ...]]:
    variant = Variant.of(spec, mask_function, score_function)
    return entry(spec, variant, _FAMILIES[variant.rung.family](variant).launch, Call, _KERNELS)
