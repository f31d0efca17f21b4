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
    """`run(module, arguments)` gives the result, or else None or a `Resumed` module.

    The original code must then give it. Keyword arguments come last, without their names.
    """


@dataclass(frozen=True, kw_only=True)
class Pattern:
    title: str
    op: Op
    is_hinted: Callable[[set[str]], bool]
    """Whether code with these words is worth tracing."""
    examples: Callable[[nn.Module | None, int, list[int]], Examples]
    """Guesses at a call with so many arguments, given the integers that the code has read."""
    is_near: Callable[[Tape], bool]
    """Whether a tape that does not match is like enough to be reported."""
    match: Callable[[Tape], Plan]
    """Takes a whole tape. Raises `Mismatch`."""


def kernel_of(op: Op) -> Callable[..., Any]:
    """The op's direct function, which here gives None where no kernel serves.

    A profile's rules compare a kernel with stock's best, and not with a chain of small ops.
    """
    return direct(op, use_profile=False, fallback=lambda *args: None)


def only_result(tape: Tape) -> Step:
    if not isinstance(tape.result, Step):
        raise Mismatch("it returns several tensors")
    return tape.result


def dtype_of(module: nn.Module | None) -> torch.dtype:
    """A likely one for its inputs."""
    dtypes = (each.dtype for each in (module.parameters() if module is not None else ()))
    return next((each for each in dtypes if each.itemsize > 1), torch.bfloat16)
