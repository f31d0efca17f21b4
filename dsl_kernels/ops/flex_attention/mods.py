"""One call's score_mod and mask_mod, traced."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.flex_attention.trace import (
    Traced,
    UnsupportedMod,
    trace_mask_mod,
    trace_score_mod,
)
from dsl_kernels.runtime.tensors import are_plain

_UNUSUAL_TENSOR = Decline("a captured tensor is on another device, or is not a plain tensor")


class Mods:
    """The traces go along with a call as its last argument, so that the functions run only once."""

    score: Traced | None = None
    mask: Traced | None = None
    error: UnsupportedMod | None = None

    def __init__(self, *, raises: bool) -> None:
        self.raises = raises
        """Whether a function that cannot be compiled is an error, or only a reason to decline."""

    def trace(self, query: Tensor, score_mod: Any, block_mask: Any) -> Mods:
        is_done = self.score or self.mask or self.error
        if not is_done and query.is_cuda and query.dtype in shapes.HALF:
            try:
                if score_mod is not None:
                    self.score = trace_score_mod(score_mod, query.device)
                if block_mask is not None:
                    self.mask = trace_mask_mod(block_mask.mask_mod, query.device)
            except UnsupportedMod as error:
                self.error = error
        return self

    @property
    def expressions(self) -> tuple[str | None, str | None]:
        score, mask = self.score, self.mask
        return score.expression if score else None, mask.expression if mask else None

    def summary(self, query: Tensor) -> Hashable:
        """All of the functions that a decision depends on."""
        return self.expressions, self.problem(query), self.error and (self.error.args, self.raises)

    def problem(self, query: Tensor) -> Decline | None:
        """What is wrong with the tensors that the functions captured."""
        captured = [each for traced in (self.score, self.mask) if traced for each in traced.tensors]
        if captured and not are_plain(captured):
            return _UNUSUAL_TENSOR
        for tensor in captured:
            if tensor.requires_grad and torch.is_grad_enabled():
                return shapes.NEEDS_GRADIENTS
            if tensor.device != query.device and not (tensor.is_cpu and tensor.dim() == 0):
                return _UNUSUAL_TENSOR
        return None
