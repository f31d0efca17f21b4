"""Cross-entropy and its gradient in stock PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from dsl_kernels.ops import host
from dsl_kernels.policy.rows.arguments import REDUCTIONS, keeps_gradient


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
    kept: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
    out: Tensor | None,
) -> Tensor:
    """The gradient of the logits. It ignores `statistics`, to allow a second derivative."""
    dim = min(kept.ndim - 1, 1)
    x, counts = kept.movedim(dim, -1).float(), target != ignore_index
    classes, index, is_mean = x.shape[-1], target.where(counts, 0), REDUCTIONS[reduction] == "mean"
    weight = x.new_ones(classes) if weight is None else weight.float()
    of_target = weight[index].where(counts, 0)
    divisor = of_target.sum() if is_mean else 1
    is_target = index.unsqueeze(-1) == torch.arange(classes, device=x.device)
    pulls = is_target * ((1 - label_smoothing) * of_target).unsqueeze(-1)
    if label_smoothing:
        pulls = pulls + weight * (label_smoothing / classes)
    mass = pulls.sum(-1, keepdim=True)
    if keeps_gradient(is_mean, host.dtype_name(kept.dtype)):
        # The value is the kept one. Derivatives are those at logits that give the same softmax.
        p = ((x * divisor + pulls) / mass.where(mass != 0, 1)).detach()
        p = (p.clamp_min(torch.finfo(p.dtype).tiny).log() + (x - x.detach())).softmax(-1)
        slopes = x.detach() * divisor + (p - p.detach()) * mass
    else:
        slopes = x.softmax(-1) * mass - pulls
    scale = (grad.float() / divisor).where(counts, 0).unsqueeze(-1)
    return (slopes * scale).to(kept.dtype).movedim(-1, dim).contiguous()
