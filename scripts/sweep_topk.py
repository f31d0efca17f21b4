#!/usr/bin/env python3
"""Looks for a top-k call that is routed and slower than stock, over seeded random calls.

Each call is timed on normal data and on every hard kind that the tests use. Exits 1 on a find.
"""

import argparse
import functools
import random
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from sweeping import log_uniform, side_by_side

from dsl_kernels import cutedsl

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from topk_cases import KINDS, assert_exact, make

MOST_ELEMENTS = 1 << 24


class Call(NamedTuple):
    rows: int
    n: int
    k: int
    dtype: torch.dtype
    largest: bool
    sorted: bool
    layout: str

    def input(self, kind: str) -> torch.Tensor:
        x = make(kind, (self.rows, self.n), self.dtype)
        if self.layout == "columns":
            return x.t().contiguous()
        if self.layout == "sliced":
            return torch.nn.functional.pad(x, (1, 2))[:, 1:-2]
        return x

    @property
    def dim(self) -> int:
        return 0 if self.layout == "columns" else 1


def random_calls(count: int, seed: int) -> Iterator[Call]:
    rng = random.Random(seed)
    spread = functools.partial(log_uniform, rng)
    for _ in range(count):
        n = spread(2, 1 << 22)
        yield Call(
            rows=spread(1, min(MOST_ELEMENTS // n, 1 << 18)),
            n=n,
            k=min(spread(1, 6000), n, 4096),
            dtype=rng.choice([torch.float32, torch.bfloat16, torch.float16]),
            largest=rng.random() < 0.7,
            sorted=rng.random() < 0.6,
            layout=rng.choice(["rows", "rows", "sliced", "columns"]),
        )


def speed_up(call: Call, kind: str) -> float | None:
    """None where the policy declines."""
    x = call.input(kind)
    options = {"k": call.k, "dim": call.dim, "largest": call.largest, "sorted": call.sorted}
    run = functools.partial(torch.topk, **options)
    with cutedsl.enabled(strict=True):
        if cutedsl.explain(torch.topk, x, **options).route == "stock":
            return None
        assert_exact(run(x), x, call.k, call.dim, call.largest)
    ours, stock = side_by_side(run, [(x,)])
    return stock / ours


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", type=int, default=10, help="how many of the worst to list")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    found = []
    for call in random_calls(arguments.calls, arguments.seed):
        found += [(ratio, kind, call) for kind in KINDS if (ratio := speed_up(call, kind))]
        torch.cuda.empty_cache()

    found.sort(key=lambda each: each[0])
    for ratio, kind, call in found[: arguments.show]:
        print(f"{ratio:5.2f}x {kind:14} {call}")
    for kind in KINDS:
        ratios = [ratio for ratio, each, _ in found if each == kind]
        mean = statistics.geometric_mean(ratios)
        print(f"{kind:14} {len(ratios)} routed, least {min(ratios):.2f}x, mean {mean:.1f}x")
    return int(found[0][0] < 1)


if __name__ == "__main__":
    sys.exit(main())
