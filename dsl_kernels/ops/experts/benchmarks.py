"""The calls that `dsl-kernels bench` times."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.ops.experts import formula
from dsl_kernels.ops.experts.formula import DIFFERENTIABLE, Arguments
from dsl_kernels.ops.experts.function import experts
from dsl_kernels.policy.experts import ExpertsCall

LAYERS = {
    "qwen3": ExpertsCall(8192, 2048, 768, 128, 8),
    "qwen3.5": ExpertsCall(8192, 2048, 512, 256, 8),
    "gpt-oss": ExpertsCall(
        8192, 2880, 2880, 32, 4, "bfloat16", "clamped", "interleaved", True, True
    ),
}


def cases() -> Iterator[Case]:
    for name, call in LAYERS.items():
        yield case(name, call)
        yield case(f"{name}-training", replace(call, gradients="xwud" + "bc" * call.bias))
    for tokens in 8, 128, 2048:
        yield case(f"qwen3-{tokens}", replace(LAYERS["qwen3"], tokens=tokens))


def case(name: str, call: ExpertsCall) -> Case:
    weights, passes = call.width * (call.outer + call.inner), 3 if call.gradients else 1
    return Case(
        name=name,
        dtype=call.dtype,
        shape=f"{call.tokens} x {call.width} x {call.inner}, {call.chosen} of {call.experts}",
        inputs=lambda: random_arguments(call),
        run=lambda *args: both_passes(experts, Arguments(*args)),
        stock=lambda *args: both_passes(grouped, Arguments(*args)),
        check=_is_accurate,
        bytes=2 * passes * weights * min(call.experts, call.entries),
        flops=2 * passes * weights * call.entries,
    )


def grouped(*args: Any) -> Tensor:
    """The quickest way in PyTorch's ops, which is what transformers does."""
    given = Arguments(*args)
    ids, order = given.ids.flatten().sort()
    ends = torch.histc(ids.int(), len(given.up), 0, len(given.up) - 1).cumsum(0, dtype=torch.int32)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = torch.nn.functional.grouped_mm(rows, weight.mT, offs=ends)
        return out if bias is None else out + bias[ids]

    before = linear(given.x[order // given.ids.shape[1]], given.up, given.up_bias)
    rows = linear(formula.activated(before, given), given.down, given.down_bias)
    rows = rows[order.argsort()].unflatten(0, given.ids.shape)
    return (rows * given.weights[..., None].to(rows.dtype)).sum(1)


def both_passes(function: Callable[..., Tensor], given: Arguments) -> list[Tensor]:
    """The result, and then the gradients that are needed. x is the incoming gradient."""
    out, wanted = function(*given), [x for x in given if isinstance(x, Tensor) and x.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, wanted, given.x.detach()) if wanted else ())]


def random_arguments(call: ExpertsCall, device: str = "cuda", skew: float = 0.0) -> Arguments:
    """With a `skew` of 1, an expert is about as popular as the inverse of its rank."""

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, call.dtype), device=device)

    def weight(rows: int, columns: int) -> Tensor:
        sides = (columns, rows) if call.transposed else (rows, columns)
        values = normal(call.experts, *sides).mul_(columns**-0.5)
        return values.mT if call.transposed else values

    odds = torch.arange(1, call.experts + 1, device=device) ** -float(skew)
    ids = odds.expand(call.tokens, -1).multinomial(call.chosen)
    weights = normal(call.tokens, call.chosen).softmax(1)
    up, down = weight(call.outer, call.width), weight(call.width, call.inner)
    up_bias, down_bias = (normal(*each.shape[:2]) if call.bias else None for each in (up, down))
    given = Arguments(normal(call.tokens, call.width), ids, weights, up, down, up_bias, down_bias)
    for letter in call.gradients:
        getattr(given, DIFFERENTIABLE[letter]).requires_grad_()
    return given._replace(activation=call.activation, gate=call.gate)


def _is_accurate(results: list[Tensor], *args: Any) -> bool:
    allowed = 2 * torch.finfo(results[0].dtype).eps
    pairs = zip(results, both_passes(formula.experts, Arguments(*args)), strict=True)
    return all(
        (x - y).norm(dtype=torch.float32) <= allowed * y.norm(dtype=torch.float32) for x, y in pairs
    )


def draw(rng: Random) -> ExpertsCall:
    widths = 64 * log_uniform(rng, 8, 48), 64 * log_uniform(rng, 2, 24)
    choice, gradients = (rng.choice([8, 32, 128]), rng.choice([1, 2, 8])), rng.choice(["", "xwud"])
    return ExpertsCall(log_uniform(rng, 1, 4096), *widths, *choice, gradients=gradients)


TRIALS = Trials(draw=draw, case=lambda call, rng: case("trial", call), calls=30)
