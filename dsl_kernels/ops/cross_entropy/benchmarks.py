"""The losses that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.cases.passes import random_tensor
from dsl_kernels.ops import rowwise_cases
from dsl_kernels.policy.cross_entropy import CrossEntropyCall


def cases() -> Iterator[Case]:
    for name, shape, dtype in (
        ("qwen", (8192, 151936), "float32"),
        ("llama", (8192, 128256), "bfloat16"),
        ("gpt2", (16384, 50257), "bfloat16"),
    ):
        yield case(CrossEntropyCall(shape, dtype, gradients=True), name)


def case(call: CrossEntropyCall, name: str = "trial") -> Case:
    matrix = call.matrix
    weight = random_tensor([matrix.n], call.dtype).abs() if call.weighted else None

    def loss(logits: Tensor, target: Tensor) -> Tensor:
        weights = weight if weight is None or weight.dtype == logits.dtype else weight.float()
        return torch.nn.functional.cross_entropy(
            logits, target, weights, reduction=call.reduction, label_smoothing=call.label_smoothing
        )

    def inputs() -> tuple[Tensor, ...]:
        logits = random_tensor(call.shape, call.dtype, call.strides)
        target = torch.randint(matrix.n, matrix.outer_shape, device="cuda")
        grad = logits.new_ones(target.shape if call.reduction == "none" else ())
        return (logits, target, grad) if call.gradients else (logits, target)

    run = rowwise_cases.ForwardAndBackward(loss) if call.gradients else loss
    made = rowwise_cases.case(call, inputs, run, 3 if call.gradients else 1, name)
    if call.dtype != "float16":
        return made
    # Stock keeps a mean's count of rows in the logits' dtype, and float16 ends at 65,504.
    return replace(made, check=lambda result, x, *others: made.check(result, x.float(), *others))


def draw(rng: Random) -> CrossEntropyCall:
    shape, strides = rowwise_cases.draw_rows(rng, 1 << 19)
    return CrossEntropyCall(
        shape,
        rowwise_cases.draw_dtype(rng),
        strides,
        reduction=rng.choice(["mean", "mean", "none"]),
        label_smoothing=rng.choice([0.0, 0.0, 0.1]),
        weighted=rng.random() < 0.15,
        gradients=rng.random() < 0.7,
    )


TRIALS = rowwise_cases.trials(draw, case, has_node=True)
