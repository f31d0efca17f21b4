"""How the core of a layer of experts becomes a call of the op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion import patterns
from dsl_kernels.ops.experts.binding import OP

Strays = Literal["skipped", "wrapped", "clamped"]


class Plan(NamedTuple):
    transposed: tuple[bool, ...]
    """For up and down: whether the layer holds it with its inputs first."""
    form: tuple[str, str, float, float]
    """The activation, the gate, alpha and the limit."""
    product_dtype: torch.dtype = torch.float64
    result_dtype: torch.dtype = torch.float64
    strays: Strays = "skipped"
    """What the code does with an id that is out of range."""
    keeps_weights: bool = True
    """Whether the code's own backward keeps up and down themselves, and not gathered copies."""

    def serve(self, run: Callable[..., Any], *tensors: Any) -> Any:
        """A row for each token, or None if `run` declines."""
        if (results := run(*self.arguments(*tensors))) is None:
            return None
        return _as(results[0], self.result_dtype)

    def arguments(
        self, x: Tensor, ids: Tensor, weights: Tensor, *parameters: Any
    ) -> tuple[Any, ...]:
        """The op's."""
        x, ids, weights = (
            t if t.ndim == 2 else t.reshape(-1, t.shape[-1]) for t in (x, ids, weights)
        )
        x, up, down, *biases = (_as(each, self.product_dtype) for each in (x, *parameters))
        if self.strays != "skipped":
            ids = ids % len(up) if self.strays == "wrapped" else ids.clamp(0, len(up) - 1)
        if not self.keeps_weights and torch.is_grad_enabled():
            up, down = up.clone(), down.clone()
        up, down = up.mT if self.transposed[0] else up, down.mT if self.transposed[1] else down
        return x, ids, weights, up, down, *biases, *self.form, False

    def obstacle(self, example: Sequence[Any], device: torch.device) -> str | None:
        """Why no kernel serves such tensors, if none does."""
        found = patterns.obstacle(OP, OP.describe(*self.arguments(*example)), device)
        return None if found is None else found.reason

    def is_worthwhile(self, x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, *_: Any) -> bool:
        """A call that copies every expert's weights is not, if it has few tokens."""
        is_cloned = not self.keeps_weights and torch.is_grad_enabled()
        return not (is_cloned or up.dtype != self.product_dtype) or ids.numel() >= len(up)


def _as(x: Any, dtype: torch.dtype) -> Any:
    return x if x is None or x.dtype == dtype else x.to(dtype)
