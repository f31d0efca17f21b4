"""Turns the masks that code applies to its scores into the one mask that a kernel takes.

The two differ where a row has every key masked. A kernel gives zeros for a row that is hidden, and
adds a bias in float32. The code's softmax gives NaN for a row of -inf, and equal weights where a
finite number has taken the scores' place or has rounded them away.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.runtime import compat

HIDING = -9984.0
"""A score at or below this is taken to be masked. It is -10000 in bfloat16."""
_BEYOND_FLOAT32 = -(2.0**33)
_GAIN = 2.0**20
"""Takes a bias from `HIDING` to where it rounds a score away in float32 too."""


class Step(NamedTuple):
    """What the code does to its scores, from its first mask on."""

    name: str
    """"add" and "fill" take a tensor, and "scale" and "round" do not."""
    dtype: torch.dtype
    """That of its result."""
    value: float = 1.0
    """The sign of what is added, the number that is filled in, or the factor."""
    hides: bool = True
    """Whether a fill's tensor is true for the hidden keys, and not for the others."""

    def value_after(self, later: Sequence[Step]) -> float:
        value = self.value
        for each in later:
            value = rounded(value * (each.value if each.name == "scale" else 1), each.dtype)
        return value


class Mask(NamedTuple):
    """The kernel's mask, and the rows that it would get wrong. Each has four dimensions."""

    tensor: Tensor | None = None
    even_rows: Tensor | None = None
    """Where the scores are all replaced, as they would be by a query of zeros."""
    nan_rows: Tensor | None = None
    """Where the scores are all -inf."""


class Masking:
    """With sinks, a row whose keys are all masked gives its weight to the sink, as a kernel's does.

    A row of -inf is still NaN if the code `is_gated`, since its softmax then has no sink.
    """

    def __init__(
        self, steps: Sequence[Step], dtype: torch.dtype, *, has_sinks: bool, is_gated: bool
    ) -> None:
        self._steps, self._dtype, self._has_sinks = tuple(steps), dtype, has_sinks
        self._has_nan = is_gated or not has_sinks
        self._fills = [each for each in steps if each.name == "fill"]
        fills = (at for at, each in enumerate(steps) if each.name == "fill")
        self.values = {steps[at].value_after(steps[at + 1 :]) for at in fills}
        """What the fills have come to at the softmax."""
        self._is_boolean = len(self.values) == 1 and all(each.name != "add" for each in steps)
        if self.values - {-math.inf} and not (self._is_boolean or has_sinks):
            # In a row with every key masked, some scores would have gradients and some not.
            raise Mismatch("it fills scores with a finite number, and has another kind of mask too")
        self._is_narrow = any(each.dtype.itemsize == 2 for each in steps)

    def __call__(self, tensors: Sequence[Tensor], *, is_kept: bool) -> Mask:
        """If the mask `is_kept` for a backward, it is none of those that the caller may change."""
        if not tensors:
            return Mask()
        if self._is_boolean:
            return self._boolean([each[(None,) * (4 - each.ndim)] for each in tensors])
        return self._additive(tensors, copies=is_kept)

    def _boolean(self, tensors: Sequence[Tensor]) -> Mask:
        pairs = zip(self._fills, tensors, strict=True)
        shown = functools.reduce(torch.logical_and, (~x if by.hides else x for by, x in pairs))
        if -math.inf in self.values:
            return Mask(shown, nan_rows=~shown.any(-1, keepdim=True) if self._has_nan else None)
        if self._has_sinks:
            return Mask(shown)
        rows = ~shown.any(-1, keepdim=True)
        return Mask(shown | rows, rows)

    def _additive(self, tensors: Sequence[Tensor], *, copies: bool) -> Mask:
        bias = self._bias(tensors)
        copies &= any(compat.is_alias_of(bias, each) for each in tensors)
        if 0 in bias.stride() and not bias.requires_grad:  # A copy need not be expanded.
            bias = bias[tuple(slice(None if step else 1) for step in bias.stride())]
        bias = bias[(None,) * (4 - bias.ndim)]
        if bias.dtype not in (self._dtype, torch.float32):
            bias = bias.float()
        if not self._has_nan:
            return Mask(bias.clone() if copies else bias)
        peak = bias.detach().amax(-1, keepdim=True)
        if self._is_narrow and not self._has_sinks:
            wide = bias.float() if bias.dtype == torch.float16 else bias
            is_lost = peak.to(wide.dtype).clamp(_BEYOND_FLOAT32, HIDING) == peak
            bias, copies = torch.where(is_lost, wide.add(wide.detach(), alpha=_GAIN), wide), False
        return Mask(bias.clone() if copies else bias, nan_rows=peak.isneginf())

    def _bias(self, tensors: Sequence[Tensor]) -> Tensor:
        """What the steps make of scores of zero."""
        given = iter(tensors)
        bias: Any = None
        for step in self._steps:
            if step.name == "add":
                term = next(given) if step.value > 0 else -next(given)
                bias = term if bias is None else bias.to(step.dtype) + term
            elif step.name == "fill":
                condition = next(given)
                bias = condition.new_zeros((), dtype=step.dtype) if bias is None else bias
                bias = bias.to(step.dtype).masked_fill(
                    condition if step.hides else ~condition, step.value
                )
            elif step.name == "scale":
                bias = bias.to(step.dtype) * step.value
            if not (bias.is_floating_point() and step.dtype == torch.float32):
                bias = bias.to(step.dtype)
        return bias


def rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
