"""`dsl_kernels.linear_cross_entropy`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dsl_kernels.ops.linear_cross_entropy.chunks import EachRow, Head, Total
from dsl_kernels.ops.linear_cross_entropy.formula import Loss
from dsl_kernels.policy.rows.arguments import REDUCTIONS
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import tensors


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The float32 cross-entropy of `F.linear(input, linear_weight, linear_bias)`, in chunks.

    The logits are first multiplied by `scale`, and then become `softcap * tanh(logits / softcap)`.
    `target` has a class for each row of `input`. Rows that it ignores cost nothing.
    """
    _check(input, linear_weight, linear_bias, target, weight, reduction)
    if isinstance(scale, Tensor) or isinstance(softcap, Tensor):
        raise ValueError("scale and softcap must be numbers. Multiply input by a learned scale.")
    steps: list[Callable[[Tensor], Tensor]] = []
    if scale is not None:
        steps.append(lambda logits: logits * scale)
    if softcap is not None:
        steps.append(lambda logits: (logits / softcap).tanh() * softcap)
    loss = Loss(weight, ignore_index, label_smoothing, steps)
    return reduced(input, linear_weight, linear_bias, target, loss, reduction)


def reduced(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: Loss, reduction: str
) -> Tensor:
    rows, classes = x.flatten(end_dim=-2) if x.ndim > 1 else x[None], target.flatten()
    out = _losses(rows, weight, bias, classes, loss, is_summed=reduction != "none")
    if reduction == "none":
        return out.view(target.shape)
    return loss.mean(out, classes) if reduction == "mean" else out


def _losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, loss: Loss, *, is_summed: bool
) -> Tensor:
    """Each row's, or their sum."""
    learned = [each for each in (x, weight, bias) if each is not None]
    if compat.under_transform() or not tensors.are_plain([*learned, target]):
        out = loss(torch.nn.functional.linear(x, weight, bias), target)
        return out.sum() if is_summed else out
    rows, kind = _counted_rows(target, loss.ignore_index), x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(kind) if is_cast else None
    # The backward may read only copies of what stock's would not keep.
    x, bias = x.index_select(0, rows), bias if bias is None else bias.clone()
    operands = (each if each is None else each.detach().to(dtype) for each in (x, weight, bias))
    head = Head._make([*operands, target[rows], loss])
    # float16's slopes would underflow without the loss scale, which only the backward is given.
    # With few rows, the weight's gradient would be more to keep than all their logits.
    is_early = is_summed and head.x.dtype != torch.float16 and len(x) >= x.shape[1]
    with torch.autocast(kind, enabled=False):
        if is_early and tensors.need_gradients(learned):
            return Total.apply(x, weight, bias, head)
        out = EachRow.apply(x, weight, bias, head)
    return out.sum() if is_summed else out.new_zeros(len(target)).index_copy(0, rows, out)


def _counted_rows(target: Tensor, ignore_index: int) -> Tensor:
    """The host must wait to learn how many they are, which a CUDA graph's capture cannot do."""
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        return torch.arange(len(target), device=target.device)
    return (target != ignore_index).nonzero().flatten()


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weights: Tensor | None,
    reduction: str,
) -> None:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not len(weight):
        raise ValueError("input must be [..., width], and linear_weight [classes, width]")
    if target.shape != x.shape[:-1] or target.dtype != torch.int64:
        raise ValueError("target must have an int64 class for each row of input")
    if any(each is not None and each.shape != weight.shape[:1] for each in (bias, class_weights)):
        raise ValueError("linear_bias and weight must have a number for each class")
    if class_weights is not None and tensors.need_gradients([class_weights]):
        raise ValueError("the classes' weights cannot be given a gradient")


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(_losses)
