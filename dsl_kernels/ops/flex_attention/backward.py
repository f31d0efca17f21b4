"""The op `flex_attention_backward`, which the forward's autograd node calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import Decline, LaunchRecord, Op, Spec, address, direct, launcher
from dsl_kernels.ops import host
from dsl_kernels.ops.attention import launches, shapes
from dsl_kernels.ops.attention.shapes import summary
from dsl_kernels.ops.flex_attention import blocks, capture_buffers
from dsl_kernels.ops.flex_attention.blocks import Blocks
from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.trace import Traced, trace_mask_mod, trace_score_mod
from dsl_kernels.policy import flex_attention as policy
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.runtime import compat

Inputs = Sequence[Any]
Gradients = Sequence[Tensor | None]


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
        *map(summary, (*inputs, statistics, grad_lse)),
        *(address(each) % 16 for each in inputs if each is not None),
        *(score and score.expression, mask and mask.expression, lists and blocks.summary(lists)),
        *(scale is None, shapes.is_served_scale(scale), wanted, learned, compat.is_deterministic()),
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


def _record(
    spec: Spec,
    call: FlexCall,
    device: torch.device,
    inputs: Any,
    statistics: Any,
    grad_lse: Any,
    *args: Any,
) -> LaunchRecord:
    scale, lists, captured, buffers = args
    return launches.backward(
        *(spec, call, device, inputs, statistics, scale),
        blocks.masking(lists, captured[1], call.q_len, call.kv_len),
        captured=captured[0],
        capture_gradients=buffers,
        grad_lse=host.contiguous(grad_lse, torch.float32),
    )


def bind(kernel: Callable[..., Any], spec: Spec, call: FlexCall, device: torch.device) -> Any:
    """In deterministic mode, the gradient of a captured tensor takes two launches."""
    run = launcher(_record, kernel, spec, call, device)
    count = math.prod((call.batch, call.heads, call.q_len, call.kv_len))

    def launch(
        inputs: Inputs,
        statistics: Tensor,
        grad_lse: Tensor | None,
        scores: Scores,
        wanted: str,
        learned: tuple[int, ...],
    ) -> Gradients:
        score, mask, lists, scale = scores
        captured = [each.arguments() if each else launches.NOTHING for each in (score, mask)]
        once = functools.partial(
            run, _complete(inputs), statistics, grad_lse, scale, lists, captured
        )
        if not (score and learned):
            return once(launches.NOTHING)
        gradients, of_captured = capture_buffers.summing(once, score, learned, count)
        return [*gradients, *of_captured]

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

    query, key, value, _, grad_out = _complete(inputs)
    found = Formula(query, key, value, *scores).backward(grad_out, grad_lse, learned)
    return [*(found[i] if name in wanted else None for i, name in enumerate("qkv")), *found[3:]]


def _complete(inputs: Inputs) -> Inputs:
    """The output has no gradient where only the LSE is used."""
    return inputs if inputs[4] is not None else (*inputs[:4], torch.zeros_like(inputs[3]))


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
run = direct(OP)
