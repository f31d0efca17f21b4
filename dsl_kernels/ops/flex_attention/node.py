"""The autograd node that takes the place of stock's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import direct
from dsl_kernels.ops.flex_attention import backward
from dsl_kernels.ops.flex_attention.backward import Scores

run_backward = direct(backward.OP)


class Forward(NamedTuple):
    """The results of a forward launch.

    The launch happens before the autograd node is built, so that any error in building the node
    comes from a saved-tensor hook.
    """

    out: Tensor
    lse: Tensor | None
    statistics: Tensor
    scores: Scores
    wanted: str
    learned: tuple[int, ...]


class FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: Forward, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """`inputs` are q, k, v and the learned tensors."""
        # Autograd refuses to save a tensor that was made in inference mode.
        read = [x.clone() if x is not None and x.is_inference() else x for x in _read(done.scores)]
        saved = *inputs[:3], done.out, done.statistics, *read
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.dtypes = [None if each is None else each.dtype for each in saved]
        ctx.scores = _reading(done.scores, [None] * len(read))
        ctx.wanted, ctx.learned = done.wanted, done.learned
        return done.out, done.lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        # A saved-tensor hook may give back another dtype.
        query, key, value, out, statistics, *read = (
            each if each is None or each.dtype == dtype else each.to(dtype)
            for each, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        )
        inputs = query, key, value, out, torch.zeros_like(out) if grad_out is None else grad_out
        scores = _reading(ctx.scores, read)
        return None, *run_backward(inputs, statistics, grad_lse, scores, ctx.wanted, ctx.learned)


def _read(scores: Scores) -> list[Tensor | None]:
    """Every tensor that the functions and the block mask hold."""
    captured = (tensor for each in scores[:2] if each for tensor in each.tensors)
    return [*captured, *(scores.blocks.lists if scores.blocks else ())]


def _reading(scores: Scores, tensors: Sequence[Any]) -> Scores:
    """Returns `scores` with `tensors` in place of the tensors that `_read` lists."""
    rest = iter(tensors)
    score, mask = (
        each and each._replace(tensors=tuple(next(rest) for _ in each.tensors))
        for each in (scores.score, scores.mask)
    )
    return Scores(score, mask, scores.blocks and scores.blocks.with_lists(*rest), scores.scale)


# `FlexAttention.apply` without the cost of its `torch.func` handling. Calls under `torch.func`
# never reach this node.
record = super(torch.autograd.Function, FlexAttention).apply
