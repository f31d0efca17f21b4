"""The sorts that `dsl-kernels bench` times, and those that `dsl-kernels tune` tries."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from dsl_kernels.cases import Case
from dsl_kernels.ops import strided_cases
from dsl_kernels.policy.dtypes import KEY_SIZES
from dsl_kernels.policy.sort import SortCall

CALLS = {
    "sample-1": SortCall((1, 151936)),
    "sample-32": SortCall((32, 151936)),
    "sample-256": SortCall((256, 128256), "bfloat16"),
    "square": SortCall((4096, 4096)),
    "short": SortCall((65536, 256)),
    "expert-ids": SortCall((1, 262144), "int64"),
}


def cases() -> Iterator[Case]:
    return (case(name, call) for name, call in CALLS.items())


def case(name: str, call: SortCall, kind: str | None = None) -> Case:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.sort(x, dim=call.dim, descending=call.descending)

    def check(result: tuple[Tensor, Tensor], x: Tensor) -> bool:
        stock = torch.sort(x, dim=call.dim, descending=call.descending, stable=True)
        return all(map(torch.equal, result, stock))

    return strided_cases.case(name, call, run, check, KEY_SIZES[call.dtype] + 8, kind)


def _draw(rng: Random) -> SortCall:
    shape, dim = strided_cases.draw_rows(rng)
    return SortCall(shape, rng.choice(list(KEY_SIZES)), dim, descending=rng.random() < 0.5)


TRIALS = strided_cases.trials(_draw, case)
