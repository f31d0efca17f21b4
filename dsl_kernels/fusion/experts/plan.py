"""How a call of a layer of experts becomes one of the op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Strays = Literal["skipped", "wrapped", "clamped"]


class Plan(NamedTuple):
    sources: tuple[str, ...]
    """Where a call finds x, the ids, the router's weights, up, down and their biases."""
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

    def serve(self, run: Callable[..., Any], x: Tensor, ids: Tensor, *tensors: Any) -> Any:
        """The layer's result, or None if `run` declines."""
        if (results := run(*self.arguments(self._in_dtype, x, ids, *tensors))) is None:
            return None
        out = results[0] if x.ndim == 2 else results[0].view(x.shape)
        return out if out.dtype == self.result_dtype else out.to(self.result_dtype)

    def arguments(
        self, cast: Callable[[Any], Any], x: Tensor, ids: Tensor, weights: Tensor, *parameters: Any
    ) -> tuple[Any, ...]:
        """The op's. `cast` gives a tensor the products' dtype."""
        if x.ndim != 2:
            x, ids, weights = (each.reshape(-1, each.shape[-1]) for each in (x, ids, weights))
        up, down, up_bias, down_bias = map(cast, parameters)
        if self.strays != "skipped":
            ids = ids % len(up) if self.strays == "wrapped" else ids.clamp(0, len(up) - 1)
        if not self.keeps_weights and torch.is_grad_enabled():
            up, down = up.clone(), down.clone()
        up, down = up.mT if self.transposed[0] else up, down.mT if self.transposed[1] else down
        return cast(x), ids, weights, up, down, up_bias, down_bias, *self.form, False

    def _in_dtype(self, x: Tensor | None) -> Tensor | None:
        return x if x is None or x.dtype == self.product_dtype else x.to(self.product_dtype)
