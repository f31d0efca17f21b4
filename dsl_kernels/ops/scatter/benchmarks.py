"""The scatters that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case, Trials, log_uniform
from dsl_kernels.cases.passes import random_tensor
from dsl_kernels.policy.dtypes import FLOAT_SIZES
from dsl_kernels.policy.scatter import ScatterCall
from dsl_kernels.policy.sizes import round_up

# Each function returns `count` indices below `bound`.
KINDS: dict[str, Callable[[int, int], Tensor]] = {
    "shuffled": lambda count, bound: (
        torch.randperm(max(count, bound), device="cuda")[:count] % bound
    ),
    "skewed": lambda count, bound: (bound ** torch.rand(count, device="cuda") - 1).long() % bound,
    "all-the-same": lambda count, bound: torch.zeros(count, dtype=torch.int64, device="cuda"),
}
EXPERTS = ScatterCall((16384, 2048), 131072, "bfloat16")
TOKENS = ScatterCall((128256, 4096), 32768, "bfloat16")

_MOST_ELEMENTS = 1 << 27


def index_add_cases() -> Iterator[Case]:
    return (case("index_add", EXPERTS, kind) for kind in ("shuffled", "all-the-same"))


def in_place_cases() -> Iterator[Case]:
    yield case("index_add_in_place", EXPERTS, "shuffled")


def embedding_cases() -> Iterator[Case]:
    yield case("embedding_backward", TOKENS, "skewed")


def case(op: str, call: ScatterCall, kind: str) -> Case:
    def inputs() -> tuple[Tensor, ...]:
        index = KINDS[kind](call.count, call.slices).to(getattr(torch, call.index_dtype))
        source = random_tensor(call.source_shape, call.dtype, call.source_strides)
        if op == "embedding_backward":
            return index, source
        base = random_tensor(call.shape, call.dtype, call.strides).zero_()
        return index, source, base

    def run(index: Tensor, source: Tensor, base: Tensor | None = None) -> Tensor:
        if base is None:
            options = call.slices, call.padding_idx, call.scale_grad_by_freq
            gradient: Tensor = torch.ops.aten.embedding_dense_backward(source, index, *options)
            return gradient
        add = base.index_add_ if op == "index_add_in_place" else base.index_add
        return add(call.dim, index, source, alpha=call.alpha)

    def check(result: Tensor, index: Tensor, source: Tensor, *base: Tensor) -> bool:
        """Compares with float32 sums, because stock rounds after adding each term."""
        zeros = [torch.zeros_like(each, dtype=torch.float32) for each in base]
        exact = run(index, source.float(), *zeros)
        tolerance = max(torch.finfo(result.dtype).eps, 1e-4)
        return bool((result - exact).norm() <= tolerance * exact.norm())

    passes = 1 if op == "embedding_backward" else 2
    elements = math.prod(call.source_shape) + passes * math.prod(call.shape)
    return Case(
        name=kind,
        dtype=call.dtype,
        shape=f"{call.count} into {' x '.join(map(str, call.shape))}",
        inputs=inputs,
        run=run,
        check=check,
        bytes=elements * FLOAT_SIZES[call.dtype],
    )


def _draw(rng: Random) -> ScatterCall:
    width = log_uniform(rng, 1, 1 << 14)
    width = round_up(width, 8) if rng.random() < 0.8 else width
    count, slices = (log_uniform(rng, 16, min(_MOST_ELEMENTS // width, 1 << 22)) for _ in range(2))
    return ScatterCall((slices, width), count, rng.choice(list(FLOAT_SIZES)))


def _cases(op: str, call: ScatterCall, rng: Random) -> list[Case]:
    """Omits all-equal indices: they are stock's worst case, so they never limit what is routed."""
    return [case(op, call, kind) for kind in ("shuffled", "skewed")]


INDEX_ADD_TRIALS, INDEX_ADD_IN_PLACE_TRIALS, EMBEDDING_BACKWARD_TRIALS = (
    Trials(draw=_draw, case=functools.partial(_cases, op), calls=250, worthwhile=1.1)
    for op in ("index_add", "index_add_in_place", "embedding_backward")
)
