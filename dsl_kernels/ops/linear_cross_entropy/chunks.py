"""Takes the rows a chunk at a time, in both passes.

    logits = x @ W.T + b      d = the slopes of the chunk's losses in its logits
    dx = d @ W                dW += d.T @ x                db += the sum of d's rows

The sum of the losses has one incoming gradient, which only scales these, so the forward computes
them, and each product runs once. Otherwise the backward computes each chunk's logits again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import Parameter

from dsl_kernels.ops.linear_cross_entropy.formula import Loss, wide
from dsl_kernels.policy.sizes import ceil_div
from dsl_kernels.runtime import compat

LEAST_ROWS = 2048
"""With fewer, reading and writing dW would take longer than the product that is added to it."""
LEAST_LOGITS = 1 << 27
"""With fewer, the GPU would wait for the host."""


class Head(NamedTuple):
    """`x`, `weight` and `bias` have the products' dtype."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    loss: Loss

    def losses(self) -> Tensor:
        return torch.cat([self.loss(logits, self.target[rows]) for rows, logits in self._chunks()])

    def with_gradients(self, of_losses: Tensor, needed: Sequence[bool]) -> list[Any]:
        """The losses, and the needed gradients of x, the weight and the bias, all in float32."""
        x, dtype, losses = self.x, wide(self.x.dtype), []
        pairs = zip((x.shape, self.weight.shape, self.weight.shape[:1]), needed, strict=True)
        dx, dw, db = (x.new_zeros(shape, dtype=dtype) if n else None for shape, n in pairs)
        for rows, logits in self._chunks():
            # Without hooks of its own, this little graph would set off a checkpoint's second pass.
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
                own = self.loss(logits.requires_grad_(), self.target[rows])
            (slopes,) = torch.autograd.grad(own, logits, of_losses[rows])
            losses.append(own.detach())
            if dx is not None:
                _add_product(dx[rows], slopes, self.weight)
            if dw is not None:
                _add_product(dw, slopes.T, x[rows])
            if db is not None:
                db += slopes.sum(0, dtype=dtype)
            del own, logits, slopes
        return [torch.cat(losses), dx, dw, db]

    def gradients_at_once(self, of_losses: Tensor, needed: Sequence[bool]) -> list[Any]:
        """The same gradients for a batch of incoming ones, which no buffer of ours could hold."""
        operands: list[Any] = [self.x, self.weight, self.bias]
        # `vmap` forbids `requires_grad_`.
        leaves = [Parameter(x) if n else x for x, n in zip(operands, needed, strict=True)]
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            losses = self.loss(torch.nn.functional.linear(*leaves), self.target)
        found = iter(torch.autograd.grad(losses, [*itertools.compress(leaves, needed)], of_losses))
        return [next(found) if n else None for n in needed]

    def _chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """They are of one size, which is the same with and without gradients."""
        count = max(len(self.x), 1)
        size = ceil_div(count, ceil_div(count, max(LEAST_ROWS, LEAST_LOGITS // len(self.weight))))
        for start in range(0, count, size):
            rows = slice(start, start + size)
            yield rows, torch.nn.functional.linear(self.x[rows], self.weight, self.bias)


class Total(torch.autograd.Function):
    """The sum of the losses."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, head: Head) -> Tensor:
        ones = x.new_ones(len(x), dtype=wide(head.x.dtype))
        losses, *gradients = head.with_gradients(ones, ctx.needs_input_grad[:3])
        ctx.dtypes = [getattr(each, "dtype", None) for each in (x, weight, bias)]
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            if x is None:
                return None
            # `out=` saves a float32 copy, but cannot take a batch of gradients.
            return torch.mul(x, grad, out=None if is_batched else torch.empty_like(x, dtype=dtype))

        _check_that_no_graph_is_wanted()
        is_batched = not compat.has_storage(grad)
        return *map(scaled, ctx.saved_tensors, ctx.dtypes), None


class EachRow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, head: Head) -> Tensor:
        ctx.loss = head.loss
        ctx.save_for_backward(*head[:4])
        return head.losses()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_that_no_graph_is_wanted()
        head, needed = Head._make([*ctx.saved_tensors, ctx.loss]), ctx.needs_input_grad[:3]
        with torch.autocast(grad.device.type, enabled=False):
            if not compat.has_storage(grad):
                return *head.gradients_at_once(grad, needed), None
            return *head.with_gradients(grad, needed)[1:], None


def _check_that_no_graph_is_wanted() -> None:
    """`once_differentiable` would say nothing, since a loss's incoming gradient is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative, so no create_graph=True")


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.is_cuda and a.dtype != total.dtype:  # Only cuBLAS gives a sum wider than its factors.
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, a.to(total.dtype), b.to(total.dtype), out=total)
