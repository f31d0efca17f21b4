"""The op `flex_attention_backward`, which the forward's autograd node calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Decline, Op, Spec, address
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.attention.backward import Gradients, Inputs
from dsl_kernels.ops.attention.backward_launcher import BackwardLauncher
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.ops.flex_attention import blocks, capture_buffers
from dsl_kernels.ops.flex_attention.blocks import Blocks
from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.trace import Traced, trace_mask_mod, trace_score_mod
from dsl_kernels.policy import flex_attention as policy
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.runtime import compat


class Scores(NamedTuple):
    """What turns a call's Q @ K.T into its scores: the two functions, the blocks and the scale."""

    score: Bound | None
    mask: Bound | None
    blocks: Blocks | None
    scale: float | None

    @classmethod
    def of(
        cls, score: Traced | None, mask: Traced | None, block_mask: Any, scale: float | None
    ) -> Scores:
        lists = block_mask and Blocks.of(block_mask)
        return cls(score.bound() if score else None, mask.bound() if mask else None, lists, scale)

    @classmethod
    def traced(
        cls, score_mod: Any, block_mask: Any, scale: float | None, device: torch.device
    ) -> Scores:
        score = score_mod and trace_score_mod(score_mod, device)
        mask = block_mask and trace_mask_mod(block_mask.mask_mod, device)
        return cls.of(score, mask, block_mask, scale)


# The functions below take these arguments. The op returns a gradient or None for q, k and v, and
# then a gradient for each learned tensor.
#   inputs      q, k, v, the forward's output, and the output's gradient
#   statistics  for each row, the maximum score and the LSE minus that maximum
#   wanted      the letters of the gradients to compute, out of "qkv"
#   learned     the indices of the score function's tensors that need gradients


def signature(
    inputs: Inputs,
    statistics: Tensor,
    grad_lse: Tensor | None,
    scores: Scores,
    wanted: str,
    learned: tuple[int, ...],
) -> Hashable:
    score, mask, lists, scale = scores
    return (
        *map(summary, (*inputs, statistics)),
        *(score and score.expression, mask and mask.expression, lists and blocks.summary(lists)),
        *(shapes.is_served_scale(scale), wanted, learned, compat.is_deterministic()),
    )


def describe(
    inputs: Inputs,
    statistics: Tensor,
    grad_lse: Tensor | None,
    scores: Scores,
    wanted: str,
    learned: tuple[int, ...],
) -> FlexCall | Decline:
    (query, key, value, *_), (score, mask, lists, scale) = inputs, scores
    sizes = shapes.sizes_of([query, key, value], scale, True)
    if isinstance(sizes, Decline):
        return sizes
    if lists and (reason := blocks.problem_with(lists, query, key.shape[2])):
        return Decline(reason)
    return FlexCall(
        **sizes,
        score_mod=score.expression if score else None,
        mask_mod=mask.expression if mask else None,
        odd_blocks=blocks.is_odd(lists),
        gradients=wanted,
        learned=learned,
    )


def bind(kernel: Callable[..., Any], spec: Spec, call: FlexCall, device: torch.device) -> Any:
    planned: tuple[BackwardLauncher, Any] | None = None
    count = math.prod((call.batch, call.heads, call.q_len, call.kv_len))

    def launch(
        inputs: Inputs,
        statistics: Tensor,
        grad_lse: Tensor | None,
        scores: Scores,
        wanted: str,
        learned: tuple[int, ...],
    ) -> Gradients:
        nonlocal planned
        score, mask, lists, scale = scores
        if planned is None:
            layout, states = blocks.plan(lists, call.q_len, call.kv_len)
            planned = BackwardLauncher(kernel, spec, inputs, summary=states), layout
        launcher, layout = planned
        to_lse = None if grad_lse is None else grad_lse.float().contiguous()

        def run(buffers: Any = None) -> Gradients:
            return launcher(
                *(inputs, statistics, scale),
                mask=mask and (*blocks.addresses(lists), layout, mask.arguments()),
                captured=score and score.arguments(),
                capture_gradients=buffers,
                grad_lse=0 if to_lse is None else address(to_lse),
            )

        if not (score and learned):
            return run()
        gradients, captured = capture_buffers.summing(run, score, learned, count)
        return [*gradients, *captured]

    return launch


def stock(
    inputs: Inputs,
    statistics: Tensor,
    grad_lse: Tensor | None,
    scores: Scores,
    wanted: str,
    learned: tuple[int, ...],
) -> Gradients:
    # This imports PyTorch's FlexAttention, which can take seconds.
    from dsl_kernels.ops.flex_attention.formula import Formula

    query, key, value, _, grad_out = inputs
    found = Formula(query, key, value, *scores).backward(grad_out, grad_lse, learned)
    return [*(found[i] if name in wanted else None for i, name in enumerate("qkv")), *found[3:]]


OP = Op(
    name="flex_attention_backward",
    call=FlexCall,
    decide=policy.decide_backward,
    grid=policy.backward_grid,
    common=lambda spec: False,
    builder="dsl_kernels.ops.flex_attention.kernels.build_backward:build",
    signature=signature,
    describe=describe,
    bind=bind,
    stock=stock,
    benchmarks="dsl_kernels.ops.flex_attention.training_benchmarks:cases",
)
