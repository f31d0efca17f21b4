"""The projection and the loss, for rows whose logits are all held at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsl_kernels.ops.cross_entropy.function import cross_entropy


class Loss(NamedTuple):
    """All that lies between a row's product and its loss."""

    class_weights: Tensor | None
    ignore_index: int
    label_smoothing: float
    steps: Sequence[Callable[[Tensor], Tensor]]
    """What is done to each logit first, such as a scale or a soft cap."""

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        """For each row, in float32 or wider."""
        for step in self.steps:
            logits = step(logits)
        return cross_entropy(
            logits,
            target,
            self.class_weights,
            ignore_index=self.ignore_index,
            reduction="none",
            label_smoothing=self.label_smoothing,
            dtype=wide(logits.dtype),
        )

    def mean(self, total: Tensor, target: Tensor) -> Tensor:
        """With no row to count it is NaN, and its gradients are 0, as in stock."""
        counts = target != self.ignore_index
        if self.class_weights is not None:
            counts = self.class_weights[target * counts].to(total.dtype) * counts
        is_any = (divisor := counts.sum()) != 0
        return (total / divisor.where(is_any, 1)).where(is_any, torch.nan)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
