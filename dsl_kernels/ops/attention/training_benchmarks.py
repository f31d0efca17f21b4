"""The training steps that `dsl-kernels bench` times: attention's forward and backward together."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels.cases import Case
from dsl_kernels.ops.attention import bias_benchmarks
from dsl_kernels.ops.attention.accuracy import attend, gradient_errors, gradients, masking
from dsl_kernels.ops.attention.benchmarks import Visible, lengths, mask_of


def causal(b: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return kv <= q


def window(b: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (kv <= q) & (q - kv < 1024)


@dataclass(frozen=True)
class TrainingProblem:
    batch: int
    heads: int
    kv_heads: int
    length: int
    size: int
    visible: Visible
    kind: str = "bool"
    """How the call is told what is visible: "bool", "is_causal", or a learned "bias"."""
    dropout_p: float = 0.0

    def shown(self) -> Tensor:
        return mask_of(self.visible, self.batch, self.length, self.length)

    def inputs(self) -> tuple[Any, ...]:
        """The output's gradient, q, k, v and the mask, laid out as a model's projections are."""
        tensors = [
            torch.randn(self.batch, self.length, heads, self.size, **_HALF).transpose(1, 2)
            for heads in (self.heads, self.heads, self.kv_heads, self.kv_heads)
        ]
        if self.kind != "bias":
            return *tensors, self.shown() if self.kind == "bool" else None
        bias = torch.randn(self.batch, self.heads, self.length, self.length, **_HALF)
        return *tensors, bias.masked_fill(~self.shown(), torch.finfo(bias.dtype).min)

    def run(self, grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = mask) -> Tensor:
            options = self.dropout_p, self.kind == "is_causal"
            grouped = self.heads != self.kv_heads
            return scaled_dot_product_attention(q, k, v, mask, *options, enable_gqa=grouped)

        return gradients(attention, self._differentiable([q, k, v, mask]), grad_out)

    def is_accurate(self, found: Any, grad_out: Tensor, *inputs: Any) -> bool:
        """Checks the last sequence's first key head, since the formula needs every score."""
        if self.dropout_p:  # The seed is not available here. Tests check these gradients.
            return all(bool(each.isfinite().all()) for each in found)

        def part(tensor: Tensor) -> Tensor:
            return tensor[-1:, : tensor.shape[1] // self.kv_heads]

        def formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor = self.shown()[-1:]) -> Tensor:  # noqa: B008
            return attend(q, k, v, masking(mask), None)

        own = [part(each) for each in self._differentiable(list(inputs))]
        errors = gradient_errors([*map(part, found)], formula, own, part(grad_out))
        return all(ours <= 2 * plain for ours, plain in errors)

    def bytes(self) -> int:
        """Each pass reads its inputs and writes its results once."""
        rows = self.batch * self.length * 6 * (self.heads + self.kv_heads)
        scores = self.batch * self.heads * self.length**2
        return 2 * (rows * self.size + 3 * scores * (self.kind == "bias"))

    def flops(self) -> int:
        """Counts two matrix products forward and five backward, for each visible score."""
        shown = self.shown().expand(self.batch, 1, self.length, self.length)
        return 14 * self.size * self.heads * int(shown.sum())

    def _differentiable(self, tensors: list[Any]) -> list[Tensor]:
        return tensors[: 4 if self.kind == "bias" else 3]


_HALF: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}

STEPS = {
    "causal": TrainingProblem(4, 32, 32, 4096, 128, causal, "is_causal"),
    "causal-as-mask": TrainingProblem(4, 32, 32, 4096, 128, causal),
    "padded-causal": TrainingProblem(
        8, 32, 8, 2048, 128, lambda *at: causal(*at) & lengths(256, 2048, 8)(*at)
    ),
    "window": TrainingProblem(1, 32, 32, 8192, 128, window),
    "documents": TrainingProblem(
        2, 16, 16, 8192, 128, lambda b, q, kv: (kv <= q) & (q // 1000 == kv // 1000)
    ),
    "window-256": TrainingProblem(2, 8, 4, 8192, 256, window),
    "bert-padded": TrainingProblem(32, 12, 12, 512, 64, lengths(64, 512, 32)),
    "bert-dropout": TrainingProblem(32, 12, 12, 512, 64, lengths(64, 512, 32), dropout_p=0.1),
    "local-64": TrainingProblem(8, 12, 12, 4096, 64, lambda b, q, kv: (q - kv).abs() <= 64),
    "t5-bias": TrainingProblem(16, 12, 12, 512, 64, lengths(64, 512, 16), "bias"),
}


def cases() -> Iterator[Case]:
    for name, step in STEPS.items():
        yield Case(
            name=name,
            dtype="bfloat16",
            shape=f"{step.batch} x {step.heads}/{step.kv_heads} x {step.length} x {step.size}",
            inputs=step.inputs,
            run=step.run,
            check=step.is_accurate,
            bytes=step.bytes,
            flops=step.flops,
        )
    yield from bias_benchmarks.cases(trains=True)
