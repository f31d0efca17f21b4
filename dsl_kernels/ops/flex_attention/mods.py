"""One call's score_mod and mask_mod, traced."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from dsl_kernels import Decline
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.flex_attention.trace import (
    Setting,
    Traced,
    UnsupportedMod,
    trace_mask_mod,
    trace_score_mod,
)
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch.tensors import are_plain

_UNUSUAL_TENSOR = Decline("a captured tensor is on another device, or is not a plain tensor")
_LEARNED_ON_THE_CPU = Decline("a captured tensor on the CPU needs a gradient")
_OWN_DERIVATIVE = Decline("the score_mod uses no_grad or an autograd.Function, and needs gradients")


class Mods:
    """A call's traces. It is passed as the last argument, so the user's functions run only once."""

    score: Traced | None = None
    mask: Traced | None = None
    error: UnsupportedMod | None = None

    def __init__(self, *, raises: bool) -> None:
        self.raises = raises
        """Whether a function that cannot be compiled is an error, or only a reason to decline."""

    def trace(self, query: Tensor, key: Tensor, score_mod: Any, block_mask: Any) -> Mods:
        is_done = self.score or self.mask or self.error
        if not is_done and query.is_cuda and query.dtype in shapes.HALF:
            device, setting = query.device, _setting(query, key)
            try:
                if score_mod is not None:
                    self.score = trace_score_mod(score_mod, device, setting)
                if block_mask is not None:
                    self.mask = trace_mask_mod(block_mask.mask_mod, device, setting)
            except UnsupportedMod as error:
                self.error = error
        return self

    @property
    def expressions(self) -> tuple[str | None, str | None]:
        score, mask = self.score, self.mask
        return score.expression if score else None, mask.expression if mask else None

    @property
    def learned(self) -> tuple[int, ...]:
        """The indices of the score_mod's tensors that need gradients."""
        return tuple(self.score.learned()) if self.score and torch.is_grad_enabled() else ()

    def summary(self, query: Tensor, wanted: str) -> Hashable:
        """Returns every property of the traced functions that a routing decision depends on."""
        error = self.error and (self.error.args, self.raises)
        return self.expressions, self.learned, self.problem(query, wanted), error

    def problem(self, query: Tensor, wanted: str) -> Decline | None:
        """Returns why no kernel can run the traced functions, or None.

        `wanted` has the letters of the gradients that the call needs, out of "qkv".
        """
        captured = [each for traced in (self.score, self.mask) if traced for each in traced.tensors]
        # A compiled call is described with fake tensors, whose real ones are known to be plain.
        if captured and type(query) is not compat.FakeTensor and not are_plain(captured):
            return _UNUSUAL_TENSOR
        for tensor in captured:
            if tensor.device == query.device:
                continue
            if not (tensor.is_cpu and tensor.dim() == 0):
                return _UNUSUAL_TENSOR
            if tensor.requires_grad and torch.is_grad_enabled():
                return _LEARNED_ON_THE_CPU
        if self.score and self.score.escapes_autograd and (wanted or self.learned):
            return _OWN_DERIVATIVE
        return None


def _setting(query: Tensor, key: Tensor) -> Setting:
    try:
        batch, heads, q_len, _ = query.shape
        bits = tuple(map(int.bit_length, (batch, heads, q_len, key.shape[2])))
    except (ValueError, IndexError, TypeError):  # The call is malformed, or its sizes are symbols.
        return Setting()
    return Setting(query.dtype, query.requires_grad, bits)
