"""The gated delta rule, by chunks or by tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.probing import constants_in
from dsl_kernels.fusion.routines.routine import Clues, Launch, Role, Routine, few_heads
from dsl_kernels.ops.delta_rule import traced
from dsl_kernels.ops.delta_rule.binding import OP

_HEADS, _GATES = Example((2, 5, 2, 16), torch.float32), Example((2, 5, 2), torch.float32)


class Form(NamedTuple):
    scale: float
    normalises: bool


def forms(clues: Clues) -> Iterator[Form]:
    numbers = [each for each in constants_in(clues.tape.actions) if each]
    scales = dict.fromkeys([clues.sizes["k"] ** -0.5, 1.0, *numbers, *(1 / x for x in numbers)])
    return itertools.starmap(Form, itertools.product(scales, (True, False)))


def compute(
    launch: Launch, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Any = None
) -> Any:
    (scale, normalises), gives_state = launch.form, len(launch.dtypes) > 1
    options = gives_state, normalises, launch.packing, True, False
    return launch.run(q, k, v, g, beta, scale, state, *options)


def short_rows(normal: Tensor) -> Tensor:
    """With a key longer than 1, the state grows without bound."""
    return normal / (2 * normal.shape[-1] ** 0.5)


SCAN = Routine(
    title="gated delta rule",
    op=OP,
    is_hinted=lambda words: {"exp", "range"} <= words,
    examples=[(_HEADS, _HEADS, _HEADS, _GATES, _GATES)],
    roles=[
        Role("q", "blhk"),
        Role("k", "blhk", short_rows),
        Role("v", "blHv"),
        Role("g", "blH", lambda normal: -0.05 * normal.abs()),
        Role("beta", "blH", torch.sigmoid),
        Role("state", "bHkv", is_optional=True),
    ],
    shrink=few_heads,
    vocabulary=["linalg_solve_triangular"],
    forms=forms,
    compute=compute,
    packing=("cu_seqlens", lambda length: torch.tensor([0, length // 3, length], device="cpu")),
    traced=traced.gated_delta_rule,
)
