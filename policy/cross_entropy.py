"""Which kernel serves cross-entropy with class indices, or its backward."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy.rows import layouts
from dsl_kernels.policy.rows.arguments import REDUCTIONS, Reduction, keeps_gradient
from dsl_kernels.policy.rows.layouts import ITEM_SIZES, Matrix
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import Meaning, described


@dataclass(frozen=True)
class CrossEntropyCall:
    shape: tuple[int, ...]
    """The shape of the logits. The classes are dimension 1, or the only dimension."""
    dtype: str = "float32"
    strides: tuple[int, ...] | None = None
    """None for contiguous logits."""
    reduction: Reduction = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    weighted: bool = False
    float32_loss: bool = False
    """Whether 16-bit logits give a float32 loss, as they do under autocast."""
    gradients: bool = False
    copies: bool = False
    """Whether the targets, the weights or the loss's gradient must be made dense first."""

    @property
    def matrix(self) -> Matrix:
        return Matrix.along(self.shape, min(len(self.shape) - 1, 1))

    @property
    def keeps_gradient(self) -> bool:
        return bool(keeps_gradient(self.reduction == "mean", self.dtype))


def decide(op: str, call: CrossEntropyCall, arch: str) -> Spec | Decline:
    problem = layouts.outside_contract(call.shape, [call.strides], call.dtype)
    if problem := problem or call.matrix.problem(call.strides):
        return Decline(problem)
    if call.reduction not in REDUCTIONS or not 0 <= call.label_smoothing <= 1:
        return Decline("reduction or label_smoothing is out of range")
    if len(call.shape) == 1 and call.reduction == "mean":
        return Decline("stock's mean of one unbatched row has rules of its own")
    return Spec.of(op, call.dtype, arch, smoothing=call.label_smoothing > 0)


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (
        Spec.of(op, dtype, arch, smoothing=each) for dtype in ITEM_SIZES for each in (False, True)
    )


@described(smoothing=Meaning("label smoothing", true="on", false="off"))
def features(call: CrossEntropyCall) -> dict[str, int | bool | str]:
    """`gradients` is not a feature, so results are bit-identical with and without autograd."""
    smoothing = call.label_smoothing > 0
    return layouts.features(call.matrix, call.dtype, call.strides) | {"smoothing": smoothing}
