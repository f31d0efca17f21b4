"""Reshapes inputs with three dimensions, or five or more, to the four that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Decline


class Outline(NamedTuple):
    """The shape and dtype that a tensor has after folding, which are enough to describe a call."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Folding(NamedTuple):
    leading: tuple[int, ...]
    """The query's sizes before its last two."""
    split: int
    """How many leading dimensions are folded into the batch. The rest are folded into the heads."""

    @classmethod
    def of(cls, operands: Sequence[Any], mask: Any) -> Folding | Decline:
        """Chooses the split, preferring one for which a broadcast mask need not be expanded."""
        leading, keys, values = (tuple(each.shape[:-2]) for each in operands)
        if not leading or len(keys) != len(leading) or keys != values or keys[:-1] != leading[:-1]:
            return Decline(
                "query, key and value must have three dimensions or more, "
                "with matching batch dimensions, and as many key heads as value heads"
            )
        if mask is not None and not broadcasts(
            mask, (*operands[0].shape[:-1], operands[1].shape[-2])
        ):
            return Decline("attn_mask does not broadcast to the scores")
        most = 1 if len(leading) == 1 and keys == leading else len(leading) - 1
        choices = [cls(leading, split) for split in range(most, -1, -1)]
        return next((each for each in choices if mask is None or each._keeps(mask)), choices[0])

    def outline(self, operand: Any) -> Outline:
        return Outline(self._folded(operand.shape), operand.dtype)

    def mask_outline(self, mask: Any) -> Outline:
        return Outline(self._folded(self.expanded(mask)), mask.dtype)

    def fold(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> list[Any]:
        """Returns the tensors with four dimensions: views where the strides allow, else copies."""
        if mask is not None:
            mask = mask.expand(self.expanded(mask))
        tensors = query, key, value, mask
        return [
            None if each is None else each.reshape(self._folded(each.shape)) for each in tensors
        ]

    def unfold(self, result: Tensor) -> Tensor:
        """Restores the leading dimensions. The result is contiguous, as stock's is."""
        return result.contiguous().view(*self.leading, *result.shape[-2:])

    def _folded(self, shape: Sequence[int]) -> tuple[int, ...]:
        return math.prod(shape[: self.split]), math.prod(shape[self.split : -2]), *shape[-2:]

    def expanded(self, mask: Any) -> tuple[int, ...]:
        """Returns the shape that the mask must be expanded to before folding.

        Dimensions that are folded together must be either all broadcast or all at full size.
        """
        own = (1,) * (len(self.leading) + 2 - mask.ndim) + tuple(mask.shape)
        sizes: list[int] = []
        for part in slice(self.split), slice(self.split, len(self.leading)):
            sizes += own[part] if all(size == 1 for size in own[part]) else self.leading[part]
        return *sizes, *own[-2:]

    def _keeps(self, mask: Any) -> bool:
        return math.prod(self.expanded(mask)) == math.prod(mask.shape)


def broadcasts(mask: Any, scores: tuple[int, ...]) -> bool:
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return 2 <= len(mask.shape) <= len(scores) and all(size in (1, full) for size, full in pairs)
