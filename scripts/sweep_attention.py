#!/usr/bin/env python3
"""Looks for an attention call that is routed and slower than stock, over seeded random calls.

The masks are the worst for us: they leave no tile empty or full. Exits 1 on a find.
"""

import argparse
import functools
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sweeping import log_uniform, side_by_side
from torch.nn.functional import scaled_dot_product_attention

from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import gradients
from dsl_kernels.ops.attention.benchmarks import operands

MASKS = ("none", "causal", "bool", "bool-keys", "additive", "additive-keys")
MOST_SCORES, MOST_KEYS = 1 << 28, 1 << 20


class Call(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    size: int
    mask: str

    def inputs(self) -> tuple[torch.Tensor | None, ...]:
        rows = 1 if self.mask.endswith("keys") else self.q_len
        noise = torch.randn(self.batch, 1, rows, self.kv_len, dtype=torch.bfloat16, device="cuda")
        mask = {"bool": noise > -1, "additive": noise}.get(self.mask.partition("-")[0])
        return *operands(self[:6]), mask


def random_calls(seed: int) -> Iterator[Call]:
    rng = random.Random(seed)

    def spread(low: int, high: int) -> int:
        size = log_uniform(rng, low, high)
        return size if size < 16 or rng.random() < 0.3 else size // 16 * 16

    while True:
        batch, kv_heads, group = spread(1, 64), spread(1, 32), rng.choice([1, 1, 4, 8])
        q_len = rng.choice([1, spread(2, 128), spread(64, 8192), spread(64, 8192)])
        kv_len = q_len if q_len > 64 and rng.random() < 0.6 else spread(32, 65536)
        size, keys = (
            rng.choice([32, 64, 64, 80, 96, 128, 128, 128, 192, 256]),
            batch * kv_heads * kv_len,
        )
        if keys <= MOST_KEYS and keys * group * q_len <= MOST_SCORES and kv_heads * group <= 64:
            yield Call(batch, kv_heads * group, kv_heads, q_len, kv_len, size, rng.choice(MASKS))


def both_passes(attention: Callable[..., torch.Tensor], *inputs: Any) -> Any:
    """The query stands in for the output's gradient."""
    *tensors, mask = inputs
    return gradients(lambda *leaves: attention(*leaves, mask), tensors, tensors[0])


def times(call: Call, training: bool) -> tuple[float, float] | None:
    """Ours and stock's; None where the policy declines."""
    options = {"is_causal": call.mask == "causal", "enable_gqa": call.heads != call.kv_heads}
    run, sets = functools.partial(scaled_dot_product_attention, **options), [call.inputs()]
    with cutedsl.enabled(strict=True):
        if cutedsl.explain(scaled_dot_product_attention, *sets[0], **options).route == "stock":
            return None
    return side_by_side(functools.partial(both_passes, run) if training else run, sets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--training", action="store_true", help="time the backward too")
    arguments = parser.parse_args()
    ratios = []
    for _, call in zip(range(arguments.calls), random_calls(arguments.seed), strict=False):
        if timed := times(call, arguments.training):
            ratios.append(timed[1] / timed[0])
            print(f"{ratios[-1]:5.2f}x {timed[0]:8.1f} us", *call)
        torch.cuda.empty_cache()
    mean = statistics.geometric_mean(ratios)
    print(f"{len(ratios)} routed, least {min(ratios):.2f}x, mean {mean:.1f}x")
    return int(min(ratios) < 1)


if __name__ == "__main__":
    sys.exit(main())
