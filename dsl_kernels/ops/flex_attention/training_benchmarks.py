"""The FlexAttention training steps that `dsl-kernels bench` times."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels.cases import Case
from dsl_kernels.ops.attention.accuracy import (
    attend,
    gradient_errors,
    gradients,
    masking,
    modifying,
)
from dsl_kernels.ops.attention.training_benchmarks import TrainingProblem, causal, window
from dsl_kernels.ops.flex_attention.benchmarks import ScoreMod, alibi, compiled_stock
from dsl_kernels.ops.flex_attention.function import flex_attention


def soft_cap() -> ScoreMod:
    return lambda score, b, h, q, kv: 30 * torch.tanh(score / 30)


def relative(table: Tensor) -> ScoreMod:
    length = len(table) // 2
    return lambda score, b, h, q, kv: score + table[q - kv + length]


def everything(b: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= 0) & (kv >= 0)


@dataclass(frozen=True)
class FlexProblem:
    step: TrainingProblem
    make: Callable[..., ScoreMod]
    learns: bool = False
    """Whether `make` takes a table with an entry for each distance, which needs its gradient."""

    @functools.cached_property
    def block_mask(self) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        visible, length = self.step.visible, self.step.length
        if visible is everything:
            return None
        batch = len(self.step.shown())
        return create_block_mask(lambda b, h, q, kv: visible(b, q, kv), batch, None, length, length)

    @functools.cached_property
    def _fixed_mod(self) -> ScoreMod:
        return self.make()

    def score_mod(self, *table: Tensor) -> ScoreMod:
        return self.make(*table) if self.learns else self._fixed_mod

    def inputs(self) -> tuple[Tensor, ...]:
        table = [torch.randn(2 * self.step.length, device="cuda")] if self.learns else []
        return *self.step.inputs()[:4], *table

    def run(self, function: Callable[..., Tensor], grad_out: Tensor, *inputs: Tensor) -> Any:
        def attention(q: Tensor, k: Tensor, v: Tensor, *table: Tensor) -> Tensor:
            grouped = q.shape[1] != k.shape[1]
            return function(q, k, v, self.score_mod(*table), self.block_mask, enable_gqa=grouped)

        return gradients(attention, inputs, grad_out)

    def run_stock(self, grad_out: Tensor, *inputs: Tensor) -> Any:
        """PyTorch 2.11 cannot compile a learned table, so that case runs SDPA with a dense bias."""
        if not self.learns:
            return self.run(compiled_stock(self), grad_out, *inputs)

        def biased(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
            zeros = table.new_zeros(1, 1, q.shape[2], k.shape[2])
            bias = modifying(self.make(table))(zeros).to(q.dtype)
            return scaled_dot_product_attention(q, k, v, bias)

        return gradients(biased, inputs, grad_out)

    def is_accurate(self, found: Any, grad_out: Tensor, *inputs: Tensor) -> bool:
        """Checks q, k and v at the first key head, since the formula needs every score."""

        def part(tensor: Tensor) -> Tensor:
            return tensor[:1, : tensor.shape[1] // self.step.kv_heads]

        def formula(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            modify, hide = modifying(self.score_mod(*inputs[3:])), masking(self.step.shown()[:1])
            return attend(q, k, v, lambda scores: hide(modify(scores)), None)

        own, grads = ([*map(part, each[:3])] for each in (inputs, found))
        errors = gradient_errors(grads, formula, own, part(grad_out))
        return all(ours <= 2 * plain for ours, plain in errors)


STEPS = {
    "alibi-causal": FlexProblem(TrainingProblem(4, 16, 16, 4096, 128, causal), alibi),
    "softcap-window": FlexProblem(TrainingProblem(2, 16, 8, 8192, 128, window), soft_cap),
    "learned-table": FlexProblem(TrainingProblem(4, 16, 16, 2048, 64, everything), relative, True),
}


def cases() -> Iterator[Case]:
    for name, flex in STEPS.items():
        step = flex.step
        yield Case(
            name=name,
            dtype="bfloat16",
            shape=f"{step.batch} x {step.heads}/{step.kv_heads} x {step.length} x {step.size}",
            inputs=flex.inputs,
            run=functools.partial(flex.run, flex_attention),
            stock=flex.run_stock,
            check=flex.is_accurate,
            bytes=step.bytes,
            flops=step.flops,
        )
