"""The compiled function of either pass, which takes one named tuple and a stream."""

from collections.abc import Callable
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dsl_kernels.ops.attention.kernels.call import Variant
from dsl_kernels.ops.attention.kernels.masks.faint import MeasureGaps
from dsl_kernels.ops.attention.kernels.masks.gather import GatherMask
from dsl_kernels.ops.attention.kernels.scores import mask_class
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.policy.attention.backward_arguments import CaptureBuffer
from dsl_kernels.policy.spec import Spec


def entry(
    spec: Spec, variant: Variant, launch: Callable[..., None], kind: type, kernels: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    """Returns the function to compile, and placeholders for its arguments.

    `launch` takes a named tuple of type `kind`, and launches some of the `kernels`.
    """
    for name, each in dict(kernels, gather=GatherMask, gaps=MeasureGaps).items():
        name_kernel(each.kernel, "Attention", name, spec.dtype, variant.width, variant.rung.mask)

    @cute.jit
    def function(call: tuple, stream: CUstream) -> None:
        launch(call, stream)

    mask, score = mask_class(variant).placeholder(variant), variant.score_function
    nothing = (Int32(0),)
    buffers = [placeholder(CaptureBuffer) for _ in score.learned] if variant.learns else nothing
    captured = score.fake_arguments() if score else nothing
    call = placeholder(kind, mask=mask, captured=captured, capture_gradients=tuple(buffers))
    return function, (call, cute.runtime.make_fake_stream())
