"""Cross-entropy and its gradient in stock PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels.policy.rows.arguments import REDUCTIONS


def loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    dtype: torch.dtype | None,
) -> Tensor:
    if dtype is not None:
        logits, weight = logits.to(dtype), None if weight is None else weight.to(dtype)
    return torch.nn.functional.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )


def gradient(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """The gradient of the logits. It ignores `statistics`, to allow a second derivative."""
    dim = min(logits.ndim - 1, 1)
    x, counts = logits.movedim(dim, -1), target != ignore_index
    classes, index = x.shape[-1], target.where(counts, 0)
    weight = x.new_ones(classes, dtype=torch.float32) if weight is None else weight.float()
    of_target = weight[index].where(counts, 0)
    scale = grad / of_target.sum() if REDUCTIONS[reduction] == "mean" else grad.float()
    is_target = index.unsqueeze(-1) == torch.arange(classes, device=x.device)
    pulls = is_target * ((1 - label_smoothing) * of_target).unsqueeze(-1)
    if label_smoothing:
        pulls = pulls + weight * (label_smoothing / classes)
    slopes = x.softmax(-1, dtype=torch.float32) * pulls.sum(-1, keepdim=True) - pulls
    return (slopes * scale.where(counts, 0).unsqueeze(-1)).to(x.dtype).movedim(-1, dim)
