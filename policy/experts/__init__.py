"""Which kernel serves a layer of experts, or its backward."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from dsl_kernels.policy.experts.arguments import MOST_CHUNKS, MOST_EXPERTS
from dsl_kernels.policy.gemm import ROWS
from dsl_kernels.policy.gradients import check_gradients
from dsl_kernels.policy.profile import Features
from dsl_kernels.policy.sizes import ceil_div, round_up
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.wording import Meaning, described

FORWARD, BACKWARD = "experts", "experts_backward"
DTYPES = "bfloat16", "float16"

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped"]
Gate = Literal["halves", "interleaved", "none"]
ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)
GATES: tuple[Gate, ...] = get_args(Gate)

_ARCH = "sm_90a"
_SIZE_MULTIPLE, _MOST_WIDTH, _MOST_ENTRIES = 8, 1 << 17, 1 << 26
_USUAL_FORMS = (
    ("silu", "halves", False),
    ("gelu_tanh", "halves", False),
    ("relu2", "none", False),
    ("clamped", "interleaved", True),
)
"""The activations, gates and layouts that models have. Others compile on first use."""


@dataclass(frozen=True)
class ExpertsCall:
    tokens: int
    width: int
    inner: int
    experts: int
    chosen: int
    dtype: str = "bfloat16"
    activation: Activation = "silu"
    gate: Gate = "halves"
    transposed: bool = False
    """Whether the weights have their inputs first in memory, as gpt-oss's do."""
    bias: bool = False
    gradients: str = ""
    """Those that are needed: `x`, the router's `w`, `u`p, `d`own, and their biases `b` and `c`."""

    def __post_init__(self) -> None:
        check_gradients(self.gradients, among="xwudbc")

    @property
    def entries(self) -> int:
        return self.tokens * self.chosen

    @property
    def outer(self) -> int:
        """The width of what the activation is given."""
        return self.inner * (1 if self.gate == "none" else 2)

    @property
    def slots(self) -> int:
        """A bound that needs no look at the ids. An expert has at most one partial tile."""
        return (self.entries // ROWS + min(self.experts, self.entries)) * ROWS

    @property
    def table_sizes(self) -> tuple[int, ...]:
        """Of each of the `Tables`, in 32-bit words."""
        return self.entries, self.slots, self.slots, 2 * (self.slots // ROWS), 2 * self.experts + 1

    @property
    def chunk(self) -> int:
        return round_up(ceil_div(self.entries, MOST_CHUNKS), 32)


def decide(op: str, call: ExpertsCall, arch: str) -> Spec | Decline:
    if problem := _problem(call, arch):
        return Decline(problem)
    form = {"activation": call.activation, "gate": call.gate}
    return Spec.of(op, call.dtype, arch, **form, transposed=call.transposed)


def _problem(call: ExpertsCall, arch: str) -> str | None:
    widths = call.width, call.inner
    if arch != _ARCH:
        return f"{FORWARD} needs {_ARCH}, not {arch}"
    if call.dtype not in DTYPES:
        return f"{FORWARD} serves {' and '.join(DTYPES)}, not {call.dtype}"
    if min(call.entries, call.experts, *widths) < 1:
        return "the tensors are empty"
    if any(each % _SIZE_MULTIPLE or each > _MOST_WIDTH for each in widths):
        return f"the widths must be multiples of {_SIZE_MULTIPLE}, and at most {_MOST_WIDTH:,}"
    if call.experts > MOST_EXPERTS or call.entries > _MOST_ENTRIES:
        return f"kernels serve up to {MOST_EXPERTS:,} experts and {_MOST_ENTRIES:,} choices in all"
    return None


@described(
    entries="the number of tokens times their experts",
    experts="the number of experts",
    weights=Meaning("an expert's matrix", "element"),
)
def features(call: ExpertsCall) -> Features:
    return {"entries": call.entries, "experts": call.experts, "weights": call.width * call.inner}


def grid(op: str, arch: str) -> Iterator[Spec]:
    for dtype, form in itertools.product(DTYPES, _USUAL_FORMS):
        call = ExpertsCall(1, 8, 8, 1, 1, dtype, *form)  # type: ignore[arg-type]
        if isinstance(spec := decide(op, call, arch), Spec):
            yield spec
