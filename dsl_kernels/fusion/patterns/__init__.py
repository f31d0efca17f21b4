"""The formulas that have kernels. Each module here states one as a `Pattern`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from dsl_kernels import Op, direct
from dsl_kernels.fusion.tape import Mismatch, Step, Tape

Examples = Iterable[tuple[Any, ...]]
Run = Callable[[Any, Sequence[Any]], Any]


class Plan(NamedTuple):
    form: str
    """Which variety of the formula it is, for the report."""
    run: Run
    """`run(module, arguments)` returns the result, or None or a `Resumed` module to fall back.

    On a fallback the original code computes the result. In `arguments`, the values of keyword
    arguments follow the positional ones.
    """


@dataclass(frozen=True, kw_only=True)
class Pattern:
    title: str
    op: Op
    is_hinted: Callable[[set[str]], bool]
    """Whether code with these words is worth tracing."""
    examples: Callable[[nn.Module | None, int, list[int]], Examples]
    """`examples(module, count, sizes)`: guessed calls with `count` arguments, to trace with.

    `sizes` are the integer attributes that the code has read, of which one may be a row's width.
    """
    is_near: Callable[[Tape], bool]
    """Whether a tape that does not match is close enough to be reported as a near miss."""
    match: Callable[[Tape], Plan]
    """Returns the plan for a complete tape, or raises `Mismatch`."""


def kernel_of(op: Op) -> Callable[..., Any]:
    """The op's direct function, which here gives None where no kernel serves.

    It ignores the card's profile, whose rules compare a kernel with stock's best kernel, and not
    with a chain of small ops.
    """
    return direct(op, use_profile=False, fallback=lambda *args: None)


def only_result(tape: Tape) -> Step:
    if not isinstance(tape.result, Step):
        raise Mismatch("it returns several tensors")
    return tape.result


def dtype_of(module: nn.Module | None) -> torch.dtype:
    """A likely dtype for the module's inputs."""
    dtypes = (each.dtype for each in (module.parameters() if module is not None else ()))
    return next((each for each in dtypes if each.itemsize > 1), torch.bfloat16)
