"""From a spec to what the compile worker compiles."""

from typing import Any

from dsl_kernels.ops.attention.kernels.backward.kernel import Backward
from dsl_kernels.ops.attention.kernels.backward.prepare import PrepareBackward
from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.entry import entry
from dsl_kernels.ops.attention.kernels.window.backward import WindowBackward
from dsl_kernels.policy.attention.backward_arguments import BackwardCall
from dsl_kernels.policy.spec import Spec

_KERNELS = {
    "prepare_backward": PrepareBackward,
    "backward": Backward,
    "backward_window": WindowBackward,
}


def build(
    spec: Spec, mask_function: Any = None, score_function: Any = None
) -> tuple[Any, tuple[Any, ...]]:
    variant = Variant.of(spec, mask_function, score_function)
    family = WindowBackward if variant.rung.family == "window" else Backward
    return entry(spec, variant, family(variant).launch, BackwardCall, _KERNELS)
