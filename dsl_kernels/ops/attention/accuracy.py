"""The standard that attention's results are held to, in benchmarks and tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Modify = Callable[[Tensor], Tensor]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modify: Modify,
    scale: float | None,
    drop: Modify = lambda p: p,
) -> Tensor:
    """The textbook formula in the inputs' own dtype. A row with no visible key gives zeros."""
    key, value = (
        each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value)
    )
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = modify(scores.to(torch.promote_types(scores.dtype, torch.float32)))
    hidden = scores.isneginf().all(-1, keepdim=True)
    p = scores.masked_fill(hidden, 0).softmax(-1).masked_fill(hidden, 0)
    return drop(p).to(value.dtype) @ value


def errors(
    result: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    modify: Modify,
    scale: float | None = None,
) -> tuple[float, float]:
    """Returns the largest errors against float64 of `result` and of `attend` in the same dtype."""
    exact = attend(query.double(), key.double(), value.double(), modify, scale)
    plain = attend(query, key, value, modify, scale)
    return float((result - exact).abs().max()), float((plain - exact).abs().max())


def masking(mask: Tensor | None) -> Modify:
    if mask is None:
        return lambda scores: scores
    if mask.dtype == torch.bool:
        return lambda scores: scores.masked_fill(~mask, -torch.inf)
    return lambda scores: scores + mask


def modifying(score_mod: Callable[..., Tensor]) -> Modify:
    """Runs a FlexAttention `score_mod` on all scores at once, by broadcasting its indices."""

    def modify(scores: Tensor) -> Tensor:
        ranges = (
            torch.arange(size, dtype=torch.int32, device=scores.device) for size in scores.shape
        )
        indices = (each.view(-1, *[1] * (3 - dim)) for dim, each in enumerate(ranges))
        return score_mod(scores, *indices).to(scores.dtype).expand_as(scores)

    return modify


def is_accurate(
    result: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, most_heads: int
) -> bool:
    """Checks the first heads only, since the formula needs every score in memory."""
    heads = min(most_heads, key.shape[1])
    own = heads * query.shape[1] // key.shape[1]
    ours, plain = errors(
        result[:, :own], query[:, :own], key[:, :heads], value[:, :heads], masking(mask)
    )
    return ours <= 2 * plain


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether two kernels' results differ by no more than their roundings can explain."""
    pairs = [(a.float(), b.float()) for a, b in zip(ours, theirs, strict=True)]
    # A gradient that should be zero is pure rounding error, so judge it at the others' scale.
    floor = max(float(b.square().mean()) for _, b in pairs) / 16
    errors = ((float((a - b).square().mean()), float(b.square().mean())) for a, b in pairs)
    return all(error <= 0.03**2 * max(size, floor) for error, size in errors)


def gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad_out: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of `function(*inputs)` with respect to each input."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        return torch.autograd.grad(function(*leaves), leaves, grad_out)


def gradient_errors(
    found: Sequence[Tensor],
    formula: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_out: Tensor,
) -> list[tuple[float, float]]:
    """Returns a pair of errors, as `errors` does, for the gradient of each input of `formula`."""
    exact = gradients(formula, [each.double() for each in inputs], grad_out.double())
    plain = gradients(formula, inputs, grad_out)
    return [
        (float((ours - right).abs().max()), float((theirs - right).abs().max()))
        for ours, theirs, right in zip(found, plain, exact, strict=True)
    ]
